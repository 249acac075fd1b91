#include "kernels/common/formats.h"

#include <gtest/gtest.h>

#include <cmath>

#include "kernels/common/histogram.h"

#ifdef DLINSPECT_HAS_CUDA_HEADERS
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace dlinspect {
namespace {

enum class Specials : uint8_t { kIeee, kTopCodeIsNan, kNegativeZeroIsNan };

// The formats' definition, in arithmetic and not in bit tricks.
double defined_value(int code, int exponent_bits, int mantissa_bits, int bias, Specials specials) {
  const int mantissa = code % (1 << mantissa_bits);
  const int exponent = (code >> mantissa_bits) % (1 << exponent_bits);
  const double sign = code >> (exponent_bits + mantissa_bits) != 0 ? -1 : 1;
  const bool top_exponent = exponent == (1 << exponent_bits) - 1;
  if (specials == Specials::kIeee && top_exponent) return mantissa == 0 ? sign * INFINITY : NAN;
  if (specials == Specials::kTopCodeIsNan && top_exponent && mantissa == (1 << mantissa_bits) - 1) {
    return NAN;
  }
  if (specials == Specials::kNegativeZeroIsNan && code == 0x80) return NAN;
  const double fraction = std::ldexp(mantissa, -mantissa_bits);
  return sign * (exponent == 0 ? std::ldexp(fraction, 1 - bias)
                               : std::ldexp(1 + fraction, exponent - bias));
}

template <class F, class Reference>
void expect_all_codes(const Reference& reference) {
  for (int code = 0; code < 1 << (8 * sizeof(typename F::Storage)); ++code) {
    const double got = F::decode(static_cast<typename F::Storage>(code));
    const double want = reference(code);
    if (std::isnan(want)) {
      ASSERT_TRUE(std::isnan(got)) << "code " << code;
    } else {
      ASSERT_EQ(bit_cast<uint64_t>(got), bit_cast<uint64_t>(want)) << "code " << code;
    }
  }
}

TEST(Formats, EveryCodeDecodesAsDefined) {
  using enum Specials;
  expect_all_codes<BFloat16>([](int c) { return defined_value(c, 8, 7, 127, kIeee); });
  expect_all_codes<Float16>([](int c) { return defined_value(c, 5, 10, 15, kIeee); });
  expect_all_codes<E5M2>([](int c) { return defined_value(c, 5, 2, 15, kIeee); });
  expect_all_codes<E4M3>([](int c) { return defined_value(c, 4, 3, 7, kTopCodeIsNan); });
  expect_all_codes<Fnuz<4, 3>>([](int c) { return defined_value(c, 4, 3, 8, kNegativeZeroIsNan); });
  expect_all_codes<Fnuz<5, 2>>(
      [](int c) { return defined_value(c, 5, 2, 16, kNegativeZeroIsNan); });
  expect_all_codes<E8M0>([](int c) { return c == 255 ? NAN : std::ldexp(1.0, c - 127); });
}

TEST(Formats, EveryCodeDecodesAsNvidiaDoes) {
#ifdef DLINSPECT_HAS_CUDA_HEADERS
  expect_all_codes<Float16>(
      [](int c) { return __half2float(__half_raw{static_cast<uint16_t>(c)}); });
  expect_all_codes<BFloat16>(
      [](int c) { return __bfloat162float(__nv_bfloat16_raw{static_cast<uint16_t>(c)}); });
  expect_all_codes<E4M3>([](int c) { return __half2float(__nv_cvt_fp8_to_halfraw(c, __NV_E4M3)); });
  expect_all_codes<E5M2>([](int c) { return __half2float(__nv_cvt_fp8_to_halfraw(c, __NV_E5M2)); });
#else
  GTEST_SKIP() << "needs the CUDA toolkit's headers";
#endif
}

TEST(Histogram, BinsChangeExactlyAtPowersOfTwo) {
  for (int exponent = kLowestExponent + 1; exponent <= kHighestExponent; ++exponent) {
    const double power = std::ldexp(1.0, exponent);
    EXPECT_EQ(exponent_bin(-power) + kLowestExponent, exponent);
    EXPECT_EQ(exponent_bin(std::nextafter(power, 0)) + kLowestExponent, exponent - 1);
  }
}

TEST(Histogram, DoublesBeyondFloatUseTheEndBinsAndTheRestHaveNone) {
  EXPECT_EQ(exponent_bin(5e-324), 0);
  EXPECT_EQ(exponent_bin(1e300), kHistogramBins - 1);
  for (const double x : {0.0, -0.0, infinity(), -infinity(), quiet_nan()}) {
    EXPECT_EQ(exponent_bin(x), kHistogramBins);
  }
}

}  // namespace
}  // namespace dlinspect
