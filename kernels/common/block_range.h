// The largest dynamic range within any block of a matrix.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

namespace dlinspect {

struct BlockSpec {
  int32_t size;
  int16_t dims;               // 1: runs along a row; 2: square tiles
  int16_t both_orientations;  // with dims 1, runs down a column count too

  friend bool operator==(const BlockSpec&, const BlockSpec&) = default;
};

struct BlockShape {
  int64_t rows;
  int64_t columns;
};

// A square tile is its own transpose, so only runs have a second orientation.
DLINSPECT_HD int orientations(BlockSpec spec) {
  return spec.dims == 1 && spec.both_orientations != 0 ? 2 : 1;
}

DLINSPECT_HD BlockShape block_shape(BlockSpec spec, int orientation) {
  if (spec.dims == 2) return {spec.size, spec.size};
  return orientation == 0 ? BlockShape{1, spec.size} : BlockShape{spec.size, 1};
}

// log2(largest / smallest), also where the quotient overflows.
DLINSPECT_HD double log2_range(double largest, double smallest) {
  const double ratio = largest / smallest;
  return ratio < infinity() ? log2(ratio) : log2(largest) - log2(smallest);
}

// Note [Magnitude keys]: without its sign, a double's bits order as integers the way its magnitude
// does, with NaN above infinity. An integer max therefore propagates NaN in any order.
DLINSPECT_HD uint64_t magnitude_key(double x) { return bit_cast<uint64_t>(x) << 1 >> 1; }

struct BlockExtremes {
  uint64_t largest = 0;
  // One below the smallest key, so that zero wraps around to the top and never wins.
  uint64_t below_smallest = UINT64_MAX;

  DLINSPECT_HD void add(double x) { add(BlockExtremes{magnitude_key(x), magnitude_key(x) - 1}); }
  DLINSPECT_HD void add(BlockExtremes other) {
    largest = greater(largest, other.largest);
    below_smallest = lesser(below_smallest, other.below_smallest);
  }
};

class WidestBlock {
 public:
  DLINSPECT_HD void add(BlockExtremes block) {
    if (block.largest == 0) return;
    const auto largest = bit_cast<double>(block.largest);
    const auto smallest = bit_cast<double>(block.below_smallest + 1);
    const double ratio = largest / smallest;
    if (ratio < infinity()) {
      ratio_ = greater(ratio_, ratio);
    } else {
      beyond_ratio_ = greater(beyond_ratio_, magnitude_key(log2_range(largest, smallest)));
    }
  }

  // The range as a magnitude key: results merge by integer max.
  [[nodiscard]] DLINSPECT_HD uint64_t key() const {
    return greater(magnitude_key(log2(ratio_)), beyond_ratio_);
  }

 private:
  double ratio_ = 1;  // kept as a ratio, to take one logarithm and not one per block
  uint64_t beyond_ratio_ = 0;
};

}  // namespace dlinspect
