// Takes text apart. Only ASCII has a meaning here, and other bytes pass through.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dlinspect {

using Words = std::vector<std::string>;

inline constexpr std::string_view kDigits = "0123456789";

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

// One digit or more, and nothing else.
inline bool is_digits(std::string_view text) {
  return !text.empty() && text.find_first_not_of(kDigits) == std::string_view::npos;
}

// Without the spaces and tabs at its ends.
inline std::string_view trimmed(std::string_view text) {
  while (!text.empty() && (text.front() == ' ' || text.front() == '\t')) text.remove_prefix(1);
  while (!text.empty() && (text.back() == ' ' || text.back() == '\t')) text.remove_suffix(1);
  return text;
}

inline std::string lowercase(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

// Calls `take` with each part between the `separators`, the empty ones too.
template <class Take>
void for_each_part(std::string_view text, std::string_view separators, const Take& take) {
  for (size_t end = 0; (end = text.find_first_of(separators)) != std::string_view::npos;) {
    take(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  take(text);
}

}  // namespace dlinspect
