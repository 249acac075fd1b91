#pragma once

#include <filesystem>
#include <string>

#include "csrc/config/node.h"

namespace dlinspect::config {

// `source` names the text in messages.
Node parse_yaml(const std::string& text, const std::string& source);

Node read_yaml(const std::filesystem::path& file);

}  // namespace dlinspect::config
