// The lines of a record file. docs/record.md describes the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "csrc/record/step_record.h"

namespace dlinspect::record {

inline constexpr int kFormatVersion = 1;

struct Header {
  int64_t start_step = 0;
  int64_t world_size = 1;
};

// Each ends in a newline.
std::string format_header(const Header& header);
std::string format_step(const StepRecord& record);

// These return nothing for a damaged line. A header of a newer version throws InputError.
std::optional<Header> parse_header(std::string_view line, const std::string& file);
std::optional<StepRecord> parse_step(std::string_view line);

}  // namespace dlinspect::record
