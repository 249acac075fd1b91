// One thread's running summary. Tiles are summed in `Real` and only their totals in double, which
// many GPUs run at 1/64 of the float rate. See Note [Float sums] and Note [Merging moments].
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstdint>

#include "kernels/common/state.h"

namespace dlinspect::cuda {

template <class Real>
class Accumulator {
 public:
  // Adds nothing and returns false if the values must go through `add_value` instead.
  template <int kSize>
  __device__ bool try_add_tile(const Real (&values)[kSize], Needs needs) {
    Real lowest = values[0];
    Real highest = values[0];
#pragma unroll
    for (int i = 1; i < kSize; ++i) {
      lowest = fmin(lowest, values[i]);
      highest = fmax(highest, values[i]);
    }
    const Real abs_sum = sum_of(values, [](Real x, Real sum) { return sum + fabs(x); });
    if (!(abs_sum < kInfinity)) return false;

    if ((needs & kNeedMoments) != 0) {
      const Real mean = sum_of(values, [](Real x, Real sum) { return sum + x; }) / kSize;
      const Real center = fmin(fmax(mean, lowest), highest);
      const Real deviations = sum_of(values, [=](Real x, Real sum) { return sum + (x - center); });
      const Real squares =
          sum_of(values, [=](Real x, Real sum) { return fma(x - center, x - center, sum); });
      const bool underflows = sizeof(Real) == sizeof(float) && squares < kSmallestTrustedSquares;
      if (!(squares < kInfinity) || (underflows && lowest != highest)) return false;
      add_moments(kSize, center, deviations, squares, abs_sum);
    }
    if ((needs & kNeedSmallValues) != 0) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) add_small_value(values[i]);
    }
    add_extremes(kSize, lowest, highest);
    return true;
  }

  __device__ void add_value(Real x) {
    if (fabs(x) < kInfinity) {
      add_moments(1, x, 0, 0, fabs(x));
      add_small_value(x);
      add_extremes(1, x, x);
    } else {
      nans_ += fabs(x) == kInfinity ? 0 : 1;
      positive_infs_ += x > 0 ? 1 : 0;
      negative_infs_ += x < 0 ? 1 : 0;
    }
  }

  [[nodiscard]] __device__ Summary summary() const {
    Summary summary{};
    summary.nan_count = nans_;
    summary.positive_inf_count = positive_infs_;
    summary.negative_inf_count = negative_infs_;
    summary.count = finites_ + summary.nan_count + summary.inf_count();
    if (finites_ == 0) return summary;
    summary.zero_count = zeros_;
    summary.min = lowest_;
    summary.max = highest_;
    summary.min_nonzero_abs = smallest_ < kInfinity ? smallest_ : 0;
    summary.abs_sum = abs_sum_;
    set_moments(summary, shift_, deviations_, squares_);
    return summary;
  }

 private:
  static constexpr Real kInfinity = INFINITY;

  // Four chains keep the rounding shallow and the pipeline full.
  template <int kSize, class Add>
  static __device__ Real sum_of(const Real (&values)[kSize], Add add) {
    Real sums[4] = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i) sums[i % 4] = add(values[i], sums[i % 4]);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // Moves sums of deviations from `center` onto this thread's shift, which takes no division.
  __device__ void add_moments(int count, double center, double deviations, double squares,
                              double abs_sum) {
    if (finites_ == 0) shift_ = center;
    const double gap = center - shift_;
    const double moved = deviations + count * gap;
    deviations_ += moved;
    squares_ += squares + gap * (deviations + moved);
    abs_sum_ += abs_sum;
  }

  __device__ void add_small_value(Real x) {
    zeros_ += x == 0 ? 1 : 0;
    smallest_ = x == 0 ? smallest_ : fmin(smallest_, fabs(x));
  }

  __device__ void add_extremes(int count, Real lowest, Real highest) {
    finites_ += count;
    lowest_ = fmin(lowest_, lowest);
    highest_ = fmax(highest_, highest);
  }

  // 32 bits save registers, and suffice: a full grid has thousands of threads.
  uint32_t finites_ = 0;
  uint32_t nans_ = 0;
  uint32_t positive_infs_ = 0;
  uint32_t negative_infs_ = 0;
  uint32_t zeros_ = 0;
  Real lowest_ = kInfinity;
  Real highest_ = -kInfinity;
  Real smallest_ = kInfinity;
  double shift_ = 0;
  double deviations_ = 0;
  double squares_ = 0;
  double abs_sum_ = 0;
};

}  // namespace dlinspect::cuda
