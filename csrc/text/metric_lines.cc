#include "csrc/text/metric_lines.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <cmath>
#include <ctime>

namespace dlinspect {
namespace {

std::string time_stamp() {
  using namespace std::chrono;
  const auto now = system_clock::now();
  const std::time_t seconds = system_clock::to_time_t(now);
  std::tm local{};
  localtime_r(&seconds, &local);
  std::array<char, 32> text{};
  const size_t length = std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S", &local);
  return fmt::format("{},{:03}", std::string_view(text.data(), length),
                     duration_cast<milliseconds>(now.time_since_epoch()).count() % 1000);
}

// Without an exponent, which the peers' parsers do not take, and with the fewest digits that give
// the same float32. Whole numbers, and those beyond float32, keep all their digits.
std::string positional(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  std::array<char, 400> text{};  // the smallest double has 324 decimals
  const auto write = [&](auto number) {
    char* end = std::to_chars(text.begin(), text.end(), number, std::chars_format::fixed).ptr;
    return std::string(text.begin(), end);
  };
  const bool fits_float = std::abs(value) >= 0x1p-126 && std::trunc(value) != value;
  const std::string digits = fits_float ? write(static_cast<float>(value)) : write(value);
  return digits.find('.') == std::string::npos ? digits + ".0" : digits;
}

}  // namespace

std::string metric_lines(std::span<const std::string> names, std::span<const double> values,
                         int64_t iteration) {
  const std::string stamp = time_stamp();
  std::string lines;
  for (size_t i = 0; i < std::min(names.size(), values.size()); ++i) {
    std::string name = names[i];
    std::ranges::replace_if(name, [](char c) { return c == '\n' || c == '\r'; }, ' ');
    lines += fmt::format("{} - INFO - {} \t\t\t\t iteration={:06} \t\t\t\t value={}\n", stamp, name,
                         iteration, positional(values[i]));
  }
  return lines;
}

}  // namespace dlinspect
