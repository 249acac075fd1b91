// Walks one line of JSON without building a tree, which would be ten times slower. It reads only
// the spellings that the writer uses, and hands any other value to nlohmann/json.
#pragma once

#include <array>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <exception>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <type_traits>

#include "csrc/text/strings.h"

namespace dlinspect::record {

struct DamagedLine : std::exception {};

// The library's own conversion is undefined for a number that does not fit.
inline int64_t parse_integer(const nlohmann::json& json) {
  const auto wide = json.get<double>();
  if (std::abs(wide) >= 0x1p63) throw DamagedLine();
  return json.is_number_float() ? static_cast<int64_t>(wide) : json.get<int64_t>();
}

// Each call reads the next value. It throws DamagedLine or nlohmann::json::exception if that is
// malformed or of another type.
class JsonCursor {
 public:
  explicit JsonCursor(std::string_view text) : at_(text.data()), end_(text.data() + text.size()) {}

  // `member(key)` must read the value. The key lasts until it reads a string or an object.
  template <class Member>
  void object(const Member& member) {
    expect('{');
    if (take('}')) return;
    do {
      const std::string_view key = string();
      expect(':');
      member(key);
    } while (take(','));
    expect('}');
  }

  template <class Element>
  void array(const Element& element) {
    expect('[');
    if (take(']')) return;
    do {
      element();
    } while (take(','));
    expect(']');
  }

  // It lasts until the next string is read.
  std::string_view string() {
    if (peek() != '"') throw DamagedLine();
    const char* close = at_ + 1;
    while (close != end_ && kIsPlain[static_cast<uint8_t>(*close)]) ++close;
    if (close == end_ || *close != '"') {
      tree().get_to(decoded_);
      return decoded_;
    }
    const std::string_view text(at_ + 1, close);
    at_ = close + 1;
    return text;
  }

  template <class Number>
  Number number() {
    // from_chars would also take "inf" and "nan".
    const char* digit = peek() == '-' ? at_ + 1 : at_;
    if (digit == end_ || !is_digit(*digit)) throw DamagedLine();
    Number value{};
    const auto [rest, error] = std::from_chars(at_, end_, value);
    const bool is_usual = error == std::errc() && (rest == end_ || ends_value(*rest)) &&
                          has_plain_digits({digit, rest});
    if (is_usual) {
      at_ = rest;
      return value;
    }
    // Such as a step of 7.0, or 1e-400.
    if constexpr (std::is_integral_v<Number>) return parse_integer(tree());
    return tree().get<Number>();
  }

  nlohmann::json tree() { return nlohmann::json::parse(raw_value()); }

  // The text of the value, unchecked.
  std::string_view raw_value() {
    peek();
    const char* start = at_;
    int64_t depth = 0;
    for (bool in_string = false; at_ != end_; ++at_) {
      const char c = *at_;
      if (in_string) {
        if (c == '\\' && at_ + 1 != end_) ++at_;
        in_string = c != '"';
      } else if (depth == 0 && (ends_value(c) || c == ':')) {
        break;
      } else {
        in_string = c == '"';
        depth += c == '{' || c == '[' ? 1 : 0;
        depth -= c == '}' || c == ']' ? 1 : 0;
      }
    }
    return {start, at_};
  }

  // The first character of the next value, or 0.
  char peek() {
    while (at_ != end_ && is_space(*at_)) ++at_;
    return at_ == end_ ? '\0' : *at_;
  }

  void expect_end() {
    peek();
    if (at_ != end_) throw DamagedLine();
  }

 private:
  static bool is_space(char c) { return c == ' ' || c == '\t' || c == '\r' || c == '\n'; }
  static bool ends_value(char c) { return c == ',' || c == '}' || c == ']' || is_space(c); }

  // What stands for itself in a string.
  static constexpr std::array<bool, 256> kIsPlain = [] {
    std::array<bool, 256> is_plain{};
    for (char c = ' '; c <= '~'; ++c) is_plain[c] = c != '"' && c != '\\';
    return is_plain;
  }();

  // JSON has no "01", "1." or "1.e5".
  static bool has_plain_digits(std::string_view number) {
    if (number.size() > 1 && number[0] == '0' && is_digit(number[1])) return false;
    size_t end = 1;
    while (end < number.size() && is_digit(number[end])) ++end;
    return end == number.size() || number[end] != '.' ||
           (end + 1 < number.size() && is_digit(number[end + 1]));
  }

  bool take(char c) {
    if (peek() != c) return false;
    ++at_;
    return true;
  }
  void expect(char c) {
    if (!take(c)) throw DamagedLine();
  }

  const char* at_;
  const char* end_;
  std::string decoded_;
};

}  // namespace dlinspect::record
