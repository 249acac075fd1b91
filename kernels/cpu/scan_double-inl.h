// The careful loop: double arithmetic on a block that may hold anything.
// Highway includes this file once per SIMD target, hence the toggling guard.
#if defined(DLINSPECT_SCAN_DOUBLE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DLINSPECT_SCAN_DOUBLE_INL_H
#undef DLINSPECT_SCAN_DOUBLE_INL_H
#else
#define DLINSPECT_SCAN_DOUBLE_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <cstdint>

#include "kernels/common/state.h"

HWY_BEFORE_NAMESPACE();
namespace dlinspect::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// A second look at the block, which is in cache by now, given its approximate mean.
inline void add_moments_in_double(const double* data, double shift, Summary& summary) {
  const hn::ScalableTag<double> d;
  const auto inf = hn::Set(d, infinity());
  auto deviations = hn::Zero(d);
  auto squares = hn::Zero(d);
  for (int64_t i = 0; i < summary.count; i += static_cast<int64_t>(hn::Lanes(d))) {
    const auto x = hn::LoadU(d, data + i);
    const auto deviation =
        hn::IfThenElseZero(hn::Lt(hn::Abs(x), inf), hn::Sub(x, hn::Set(d, shift)));
    deviations = hn::Add(deviations, deviation);
    squares = hn::MulAdd(deviation, deviation, squares);
  }
  set_moments(summary, shift, hn::GetLane(hn::SumOfLanes(d, deviations)),
              hn::GetLane(hn::SumOfLanes(d, squares)));
}

// `count` is a multiple of the vector length.
inline Summary scan_double_vectors(const double* data, int64_t count, Needs needs) {
  const hn::ScalableTag<double> d;
  const auto zero = hn::Zero(d);
  const auto inf = hn::Set(d, infinity());
  const auto minus_inf = hn::Neg(inf);
  auto lowest = inf, highest = minus_inf, smallest = inf, sum = zero, abs_sum = zero;
  size_t finites = 0, positive_infs = 0, negative_infs = 0, zeros = 0;

  for (int64_t i = 0; i < count; i += static_cast<int64_t>(hn::Lanes(d))) {
    const auto x = hn::LoadU(d, data + i);
    const auto finite = hn::Lt(hn::Abs(x), inf);
    const auto value = hn::IfThenElseZero(finite, x);
    finites += hn::CountTrue(d, finite);
    positive_infs += hn::CountTrue(d, hn::Eq(x, inf));
    negative_infs += hn::CountTrue(d, hn::Eq(x, minus_inf));
    lowest = hn::Min(lowest, hn::IfThenElse(finite, x, inf));
    highest = hn::Max(highest, hn::IfThenElse(finite, x, minus_inf));
    sum = hn::Add(sum, value);
    abs_sum = hn::Add(abs_sum, hn::Abs(value));
    if ((needs & kNeedSmallValues) != 0) {
      zeros += hn::CountTrue(d, hn::Eq(x, zero));
      smallest = hn::Min(smallest, hn::IfThenElse(hn::Eq(value, zero), inf, hn::Abs(value)));
    }
  }

  Summary summary{};
  summary.count = count;
  summary.positive_inf_count = static_cast<int64_t>(positive_infs);
  summary.negative_inf_count = static_cast<int64_t>(negative_infs);
  summary.nan_count = count - static_cast<int64_t>(finites) - summary.inf_count();
  summary.zero_count = static_cast<int64_t>(zeros);
  if (finites == 0) return summary;

  summary.min = hn::GetLane(hn::MinOfLanes(d, lowest));
  summary.max = hn::GetLane(hn::MaxOfLanes(d, highest));
  summary.abs_sum = hn::GetLane(hn::SumOfLanes(d, abs_sum));
  const double min_nonzero_abs = hn::GetLane(hn::MinOfLanes(d, smallest));
  summary.min_nonzero_abs = min_nonzero_abs < infinity() ? min_nonzero_abs : 0;
  if ((needs & kNeedMoments) != 0) {
    const double mean = hn::GetLane(hn::SumOfLanes(d, sum)) / static_cast<double>(finites);
    add_moments_in_double(data, std::clamp(mean, summary.min, summary.max), summary);
  }
  return summary;
}

inline Summary scan_in_double(const double* data, int64_t count, Needs needs) {
  const int64_t whole = count - count % static_cast<int64_t>(hn::Lanes(hn::ScalableTag<double>()));
  Summary summary = scan_double_vectors(data, whole, needs);
  for (int64_t i = whole; i < count; ++i) merge(summary, summary_of(data[i]));
  return summary;
}

}  // namespace dlinspect::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
