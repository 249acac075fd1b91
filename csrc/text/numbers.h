// Numbers as people type them and as they like to read them. A spelling that could mean two values
// is refused. The parsers throw InputError, whose message the caller puts a place in front of.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace dlinspect {

// A finite number: 0.5, 1.6E15, 1_000, 1,000,000.5.
double parse_number(std::string_view typed);

// The same, above zero.
double parse_positive(std::string_view typed);

// The same, but as in a count, a comma before three digits groups thousands.
double parse_grouped(std::string_view typed);

// A finite number that may be a percentage: 0.9 or 90%.
double parse_share(std::string_view typed);

// A positive number that may end in K, M, B (or G) or T, in either case: 70B, 7e9, 1.8t.
double parse_amount(std::string_view typed);

// A whole number of at least `lowest`, or a product of them: 512, 16,384, 1e3, 2x32x8.
int64_t parse_count(std::string_view typed, int64_t lowest = 1);

std::string format_count(int64_t count);     // 16,384
std::string format_amount(double amount);    // 70.55B
std::string format_bytes(double bytes);      // 1.50 GiB
std::string format_seconds(double seconds);  // 12.3 ms
std::string format_percent(double share);    // 53.8%

// `1 host`, `2,048 hosts`.
std::string count_of(int64_t count, std::string_view noun);

}  // namespace dlinspect
