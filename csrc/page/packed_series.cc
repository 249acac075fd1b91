#include "csrc/page/packed_series.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <string_view>
#include <vector>

namespace dlinspect::page {
namespace {

using diagnose::Point;

constexpr int kDroppedBits = 13;
constexpr uint32_t kLargestCode = 0x7F7FFFFF >> kDroppedBits;
constexpr float kAlikeFactor = 2;

int64_t code_of(float value) {
  const auto bits = std::bit_cast<uint32_t>(std::abs(value));
  const int64_t code = std::min((bits + (1U << (kDroppedBits - 1))) >> kDroppedBits, kLargestCode);
  return value < 0 ? -code : code;
}

void append_leb128(std::string& bytes, uint64_t number) {
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  bytes += static_cast<char>(number);
}

std::string base64(std::string_view bytes) {
  constexpr std::string_view kAlphabet =
      "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string text;
  uint32_t pending = 0;
  int bits = 0;
  for (const unsigned char byte : bytes) {
    pending = pending << 8 | byte;
    for (bits += 8; bits >= 6; bits -= 6) text += kAlphabet[pending >> (bits - 6) & 63];
  }
  if (bits > 0) text += kAlphabet[pending << (6 - bits) & 63];
  return text;
}

bool are_alike(const Point& a, const Point& b) {
  if (a.non_finite > 0 || b.non_finite > 0) return a.finite == 0 && b.finite == 0;
  return std::max(a.peak(), b.peak()) <= kAlikeFactor * std::min(a.peak(), b.peak());
}

uint64_t steps_between(int64_t first, int64_t last) {
  return static_cast<uint64_t>(last) - static_cast<uint64_t>(first);
}

}  // namespace

std::string encode(std::span<const Point> points, int64_t origin, double resolution) {
  std::vector<Point> joined;
  for (const Point& point : points) {
    const bool joins = !joined.empty() && are_alike(joined.back(), point) &&
                       steps_between(joined.back().first_step, point.last_step) + 1 <= resolution;
    if (joins) {
      join(joined.back(), point);
    } else {
      joined.push_back(point);
    }
  }

  std::string bytes;
  int64_t last_code = 0;
  for (const Point& point : joined) {
    append_leb128(bytes, steps_between(origin, point.first_step));
    origin = point.first_step;
    append_leb128(bytes, 4 * steps_between(point.first_step, point.last_step) +
                             (point.non_finite > 0 ? 2 : 0) + (point.finite > 0 ? 1 : 0));
    if (point.finite == 0) continue;
    const int64_t code = code_of(point.high);
    const int64_t change = code - last_code;
    append_leb128(bytes, change < 0 ? -2 * change - 1 : 2 * change);
    append_leb128(bytes, code - code_of(point.low));
    last_code = code;
  }
  return base64(bytes);
}

}  // namespace dlinspect::page
