// What all subcommands print in the same way.
#pragma once

#include <fmt/format.h>

#include "csrc/text/json.h"
#include "csrc/text/table.h"

namespace dlinspect::cli {

inline void print_json(const Json& json) { fmt::print("{}\n", format_json(json, 2)); }

inline std::string warning_line(const std::string& warning) {
  return fmt::format("{} {}\n", styled("warning:", Style::kYellow), printable(warning));
}

inline void print_warnings(const Words& warnings) {
  for (const std::string& warning : warnings) fmt::print("{}", warning_line(warning));
}

// For a command whose stdout may be another program's input.
inline void warn_on_stderr(const Words& warnings) {
  for (const std::string& warning : warnings)
    fmt::print(stderr, "warning: {}\n", printable(warning));
}

}  // namespace dlinspect::cli
