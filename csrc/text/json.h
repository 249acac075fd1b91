// The JSON that commands print and pages embed.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

namespace dlinspect {

using Json = nlohmann::ordered_json;

template <class Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

inline Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

// On one line if `indent` is negative. Names from users' files need not be valid UTF-8.
inline std::string format_json(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

}  // namespace dlinspect
