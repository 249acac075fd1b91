// Options whose text is parsed into a value.
#pragma once

#include <string>
#include <utility>

#include "csrc/cli/command.h"
#include "csrc/errors.h"
#include "csrc/text/numbers.h"

namespace dlinspect::cli {

template <class Target, class Parse>
Option parsed(std::string names, std::string value_name, std::string help, Target& target,
              Parse parse, bool required = false) {
  return {std::move(names), std::move(help),
          Option::Parser([&target, parse](const std::string& typed) { target = parse(typed); }),
          required, std::move(value_name)};
}

inline int64_t parse_size(const std::string& typed) { return parse_count(typed); }
inline int64_t parse_index(const std::string& typed) { return parse_count(typed, 0); }

// With commas or spaces between them.
inline Words parse_names(const std::string& typed) {
  Words names;
  for_each_part(typed, ", \t\n", [&](std::string_view name) {
    if (!name.empty()) names.emplace_back(name);
  });
  if (names.empty()) throw InputError("expected names with commas between them, found none");
  return names;
}

// An empty path, as an unset shell variable gives, must not pass for an option that was left out.
inline Option path_option(std::string names, std::string value_name, std::string help,
                          std::string& path, bool required = false) {
  const auto parse = [](const std::string& typed) {
    if (typed.empty()) throw InputError("is empty; give a value, or check the shell variable");
    return typed;
  };
  return parsed(std::move(names), std::move(value_name), std::move(help), path, parse, required);
}

inline Option json_option(bool& json) { return {"--json", "Print JSON", &json}; }

inline Option hardware_option(std::string& file) {
  return path_option("--hardware", "FILE", "A YAML file that adds to the built-in hardware table",
                     file);
}

}  // namespace dlinspect::cli
