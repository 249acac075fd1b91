// The fixed-size value that every statistic is a function of, and the one merge that joins vector
// blocks, threads, GPU blocks and micro-batches.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

namespace dlinspect {

// Note [Non-finite values]: NaN and the infinities are only counted. The floating fields describe
// the finite values, so no merge depends on how a min or max instruction treats NaN.
//
// All-zero bits are the empty summary, so clearing memory resets one.
struct Summary {
  int64_t count;
  int64_t nan_count;
  int64_t positive_inf_count;
  int64_t negative_inf_count;
  int64_t zero_count;
  double min;
  double max;
  double min_nonzero_abs;  // 0 when there is none
  double mean;
  double m2;  // sum of squared deviations from the mean
  double abs_sum;

  [[nodiscard]] DLINSPECT_HD int64_t inf_count() const {
    return positive_inf_count + negative_inf_count;
  }
  [[nodiscard]] DLINSPECT_HD int64_t finite_count() const {
    return count - nan_count - inf_count();
  }
};

template <class Real>
DLINSPECT_HD Real lesser_nonzero(Real a, Real b) {
  return a == 0 || (b != 0 && b < a) ? b : a;
}

// Note [Merging moments]: summaries carry (count, mean, M2). Subtracting the squared mean from the
// mean square loses every digit when the mean dwarfs the spread, so kernels sum deviations from a
// shift that lies near the mean.
DLINSPECT_HD void set_moments(Summary& summary, double shift, double deviation_sum,
                              double squared_deviation_sum) {
  const double offset = deviation_sum / static_cast<double>(summary.finite_count());
  summary.mean = shift + offset;
  summary.m2 = squared_deviation_sum == infinity()
                   ? infinity()
                   : greater(squared_deviation_sum - deviation_sum * offset, 0.0);
}

// Note [Float sums]: kernels add in float for speed, at most about ten roundings deep, and then
// move on in double. That holds 1e-6 unless squares leave float's range: an overflow shows as inf,
// and an underflow can only matter when the sum of squares is below this. Either way the values are
// summed again in double.
inline constexpr float kSmallestTrustedSquares = 0x1p-85F;

DLINSPECT_HD void merge(Summary& into, const Summary& other) {
  const int64_t ours = into.finite_count();
  const int64_t theirs = other.finite_count();
  into.count += other.count;
  into.nan_count += other.nan_count;
  into.positive_inf_count += other.positive_inf_count;
  into.negative_inf_count += other.negative_inf_count;
  into.zero_count += other.zero_count;
  if (theirs == 0) return;

  into.min_nonzero_abs = lesser_nonzero(into.min_nonzero_abs, other.min_nonzero_abs);
  into.abs_sum += other.abs_sum;
  if (ours == 0) {
    into.min = other.min;
    into.max = other.max;
    into.mean = other.mean;
    into.m2 = other.m2;
    return;
  }
  into.min = lesser(into.min, other.min);
  into.max = greater(into.max, other.max);
  const double delta = other.mean - into.mean;
  const double step = delta * (static_cast<double>(theirs) / static_cast<double>(ours + theirs));
  into.mean += step;
  into.m2 += other.m2 + delta * step * static_cast<double>(ours);
}

DLINSPECT_HD Summary summary_of(double x) {
  Summary summary{};
  summary.count = 1;
  if (x != x) {
    summary.nan_count = 1;
  } else if (x == infinity()) {
    summary.positive_inf_count = 1;
  } else if (x == -infinity()) {
    summary.negative_inf_count = 1;
  } else {
    summary.zero_count = x == 0 ? 1 : 0;
    summary.min = summary.max = summary.mean = x;
    summary.min_nonzero_abs = summary.abs_sum = fabs(x);
  }
  return summary;
}

// The summary of the same values, each divided by a positive `divisor`.
DLINSPECT_HD Summary divided(Summary summary, double divisor) {
  summary.min /= divisor;
  summary.max /= divisor;
  summary.min_nonzero_abs /= divisor;
  summary.mean /= divisor;
  summary.m2 = summary.m2 / divisor / divisor;
  summary.abs_sum /= divisor;
  return summary;
}

}  // namespace dlinspect
