// The histogram of binary exponents: bin i counts the finite, non-zero values with
// floor(log2|x|) = kLowestExponent + i. Histograms merge by addition.
#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

namespace dlinspect {

// All of float32, subnormals included. A float64 beyond that counts in the nearest bin.
inline constexpr int kLowestExponent = -149;
inline constexpr int kHighestExponent = 127;
inline constexpr int kHistogramBins = kHighestExponent - kLowestExponent + 1;

// Returns kHistogramBins for a value that has no bin, so that callers count without a branch.
DLINSPECT_HD int exponent_bin(double x) {
  const uint64_t magnitude = bit_cast<uint64_t>(x) << 1;
  const int field = static_cast<int>(magnitude >> 53);
  const int bin = lesser(greater(field - 1023 - kLowestExponent, 0), kHistogramBins - 1);
  return magnitude == 0 || field == 0x7FF ? kHistogramBins : bin;
}

}  // namespace dlinspect
