#include "csrc/config/fields.h"

#include <fmt/format.h>

#include "csrc/text/numbers.h"

namespace dlinspect::config {

const Node* optional_field(const Node& map, std::string_view key) {
  const Node* field = map.find(key);
  return field == nullptr || field->is_null() ? nullptr : field;
}

const Node& required_field(const Node& map, std::string_view key) {
  const Node* field = map.find(key);
  if (field == nullptr) map.fail(fmt::format("the key {} is missing; add it", quote(key)));
  return *field;
}

void require_fields(const Node& map, const Words& keys) {
  Words missing;
  for (const std::string& key : keys) {
    if (map.find(key) == nullptr) missing.push_back(quote(key));
  }
  if (missing.size() > 1) {
    map.fail(fmt::format("the keys {} are missing; add them", list_some(missing, keys.size())));
  }
  for (const std::string& key : keys) required_field(map, key);
}

int64_t as_size(const Node& node) { return node.as_integer(1, kLargestSize); }

double as_positive(const Node& node) { return parse_field(node, parse_positive); }

double as_between(const Node& node, double lowest, double highest) {
  const double value = parse_field(node, parse_number);
  if (value < lowest || value > highest) {
    node.fail(fmt::format("must be from {} to {}, found {}", lowest, highest, node.text));
  }
  return value;
}

size_t as_choice(const Node& node, const Words& choices) {
  const std::string key = name_key(node.as_text());
  for (size_t i = 0; i < choices.size(); ++i) {
    if (name_key(choices[i]) == key) return i;
  }
  node.fail(fmt::format("unknown value {}; {}", quote(node.text), suggest(node.text, choices)));
}

int64_t size_or(const Node& map, std::string_view key, int64_t absent) {
  const Node* field = optional_field(map, key);
  return field == nullptr ? absent : as_size(*field);
}

bool flag_or(const Node& map, std::string_view key, bool absent) {
  const Node* field = optional_field(map, key);
  return field == nullptr ? absent : field->as_bool();
}

std::string name_key(std::string_view name) {
  std::string key = lowercase(name);
  std::erase_if(key, [](char c) { return c == ' ' || c == '-' || c == '_'; });
  return key;
}

}  // namespace dlinspect::config
