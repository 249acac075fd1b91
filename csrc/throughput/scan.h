// Picks values out of a log's lines. A JSON library will not do: these lines hold bare NaN and are
// often cut short, and a gigabyte of them must pass in seconds.
#pragma once

#include <charconv>
#include <optional>
#include <string_view>

#include "csrc/text/strings.h"

namespace dlinspect::throughput {

inline std::string_view unquoted(std::string_view text) {
  const bool is_quoted = text.size() >= 2 && text.front() == '"' && text.back() == '"';
  return is_quoted ? text.substr(1, text.size() - 2) : text;
}

// What follows the first `marker`.
inline std::optional<std::string_view> after(std::string_view text, std::string_view marker) {
  const size_t at = text.find(marker);
  if (at == std::string_view::npos) return std::nullopt;
  return text.substr(at + marker.size());
}

// A cut line runs into the next one, whose marker is then the one that counts.
inline std::optional<std::string_view> after_last(std::string_view text, std::string_view marker) {
  std::optional<std::string_view> rest;
  while (const auto next = after(rest.value_or(text), marker)) rest = next;
  return rest;
}

inline bool contains(std::string_view text, std::string_view part) {
  return after(text, part).has_value();
}

// Takes a number, which may be NaN or infinite, and the spaces around it off the front.
inline std::optional<double> take_number(std::string_view& text) {
  text = trimmed(text);
  double value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc{}) return std::nullopt;
  text = trimmed(text.substr(end - text.data()));
  return value;
}

inline std::optional<double> number_after(std::string_view text, std::string_view marker) {
  std::optional<std::string_view> rest = after(text, marker);
  return rest ? take_number(*rest) : std::nullopt;
}

// The length of the JSON value at the front, or 0 if it does not end.
inline size_t json_value_length(std::string_view text) {
  size_t depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
      if (depth == 0) return i < text.size() ? i + 1 : 0;
    } else if (c == '{' || c == '[') {
      ++depth;
    } else if (c == '}' || c == ']') {
      if (depth == 0) return i;
      if (--depth == 0) return i + 1;
    } else if (c == ',' && depth == 0) {
      return i;
    }
  }
  return 0;
}

// Calls `take(key, value's text)` for each member of a JSON object. Returns whether it was whole.
template <class Take>
bool for_each_member(std::string_view text, const Take& take) {
  const auto take_value = [&text] {
    text = trimmed(text.substr(1));
    const std::string_view value = text.substr(0, json_value_length(text));
    text = trimmed(text.substr(value.size()));
    return trimmed(value);
  };
  if (!text.starts_with('{')) return false;
  do {
    const std::string_view key = take_value();
    if (key.empty()) return text.starts_with('}');
    if (!text.starts_with(':')) return false;
    const std::string_view value = take_value();
    if (value.empty()) return false;
    take(unquoted(key), value);
  } while (text.starts_with(','));
  return text.starts_with('}');
}

}  // namespace dlinspect::throughput
