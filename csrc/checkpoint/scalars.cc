#include "csrc/checkpoint/scalars.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "kernels/common/formats.h"

namespace dlinspect::checkpoint {
namespace {

// Enough for the states of random generators. The work grows with the square of the length.
constexpr size_t kLongestIntegerBytes = 32;
constexpr size_t kLongestIntegerDigits = 80;

std::string with_point(const std::string& text) {
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// From little-endian bytes, in two's complement if `is_signed`.
std::string decimal_of(std::string bytes, bool is_signed) {
  const bool is_negative = is_signed && static_cast<uint8_t>(bytes.back()) >= 0x80;
  if (is_negative) {
    unsigned carry = 1;
    for (char& byte : bytes) {
      carry += static_cast<uint8_t>(~byte);
      byte = static_cast<char>(carry);
      carry >>= 8;
    }
  }
  std::string digits;
  do {
    unsigned rest = 0;
    for (size_t i = bytes.size(); i-- > 0;) {
      rest = rest << 8 | static_cast<uint8_t>(bytes[i]);
      bytes[i] = static_cast<char>(rest / 10);
      rest %= 10;
    }
    digits.insert(0, 1, static_cast<char>('0' + rest));
  } while (bytes.find_first_not_of('\0') != std::string::npos);
  return is_negative ? "-" + digits : digits;
}

// Protocol 2 spells each byte as the character of that number, in UTF-8.
std::string bytes_of_scalar(const Value& value) {
  constexpr size_t kLongest = 32;
  if (value.callee() != "_codecs.encode") return std::string(value.text.substr(0, kLongest));
  std::string bytes;
  for (const char c : value.arguments().at(0).text.substr(0, kLongest)) {
    const auto code = static_cast<uint8_t>(c);
    if ((code & 0xc0) == 0x80 && !bytes.empty()) {
      bytes.back() = static_cast<char>(static_cast<uint8_t>(bytes.back()) << 6 | (code & 0x3f));
    } else {
      bytes += c;
    }
  }
  return bytes;
}

}  // namespace

std::string real_text(double number) { return with_point(fmt::format("{}", number)); }

std::string long_integer_text(const Value& value) {
  if (value.integer == 0) {
    const std::string_view digits =
        value.text.substr(0, value.text.find_first_not_of("-0123456789"));
    if (!digits.empty() && digits.size() <= kLongestIntegerDigits) return std::string(digits);
  } else if (value.text.size() <= kLongestIntegerBytes) {
    return decimal_of(std::string(value.text), true);
  }
  return "<a long integer>";
}

std::optional<std::string> numpy_scalar_text(const Value& call) {
  if (!call.callee().starts_with("numpy.") || !call.callee().ends_with(".multiarray.scalar")) {
    return std::nullopt;
  }
  const Value& dtype = call.arguments().at(0);
  const std::string_view code = dtype.arguments().at(0).text;
  std::string bytes = bytes_of_scalar(call.arguments().at(1));
  if (bytes.empty() || code.size() != 2 || code.substr(1) != std::to_string(bytes.size()))
    return std::nullopt;
  if (dtype.state().at(1).text == ">") std::ranges::reverse(bytes);
  if (code[0] == 'i' || code[0] == 'u') return decimal_of(bytes, code[0] == 'i');
  uint64_t bits = 0;
  for (size_t i = bytes.size(); i-- > 0;) bits = bits << 8 | static_cast<uint8_t>(bytes[i]);
  if (code == "b1") return bits != 0 ? "True" : "False";
  if (code == "f8") return real_text(std::bit_cast<double>(bits));
  if (code != "f4" && code != "f2") return std::nullopt;
  const float number = code == "f2" ? Float16::decode(static_cast<uint16_t>(bits))
                                    : std::bit_cast<float>(static_cast<uint32_t>(bits));
  return with_point(fmt::format("{}", number));
}

}  // namespace dlinspect::checkpoint
