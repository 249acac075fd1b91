// Reads the fields of a mapping: a recipe's, a model's, a plan's. All of these throw ConfigError.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "csrc/config/node.h"
#include "csrc/errors.h"

namespace dlinspect::config {

// Far above any real size, and low enough that products of two cannot overflow.
inline constexpr int64_t kLargestSize = int64_t{1} << 30;

// Null if the key is absent or has no value.
const Node* optional_field(const Node& map, std::string_view key);
const Node& required_field(const Node& map, std::string_view key);
// Names all that are missing at once.
void require_fields(const Node& map, const Words& keys);

// Calls `parse(text)`, and puts the node's place before its complaint.
template <class Parse>
auto parse_field(const Node& node, const Parse& parse) {
  const std::string& text = node.as_text();
  try {
    return parse(text);
  } catch (const InputError& error) {
    node.fail(error.what());
  }
}

int64_t as_size(const Node& node);
double as_positive(const Node& node);
double as_between(const Node& node, double lowest, double highest);
// The position of the node's text among `choices`. Case and punctuation do not matter.
size_t as_choice(const Node& node, const Words& choices);

int64_t size_or(const Node& map, std::string_view key, int64_t absent);
bool flag_or(const Node& map, std::string_view key, bool absent);

// What is left of a name without its case, spaces, dashes and underscores.
std::string name_key(std::string_view name);

}  // namespace dlinspect::config
