// The table of statistics: each is a name, the work it needs and a function of a summary.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/state.h"

namespace dlinspect {
namespace formula {

// These put back the values that the summary only counted; see Note [Non-finite values].

DLINSPECT_HD bool undefined(const Summary& s) { return s.count == 0 || s.nan_count > 0; }

DLINSPECT_HD double minimum(const Summary& s) {
  if (undefined(s)) return quiet_nan();
  if (s.negative_inf_count > 0) return -infinity();
  return s.finite_count() > 0 ? s.min : infinity();
}

DLINSPECT_HD double maximum(const Summary& s) {
  if (undefined(s)) return quiet_nan();
  if (s.positive_inf_count > 0) return infinity();
  return s.finite_count() > 0 ? s.max : -infinity();
}

DLINSPECT_HD double amax(const Summary& s) {
  return undefined(s) ? quiet_nan() : greater(fabs(minimum(s)), fabs(maximum(s)));
}

DLINSPECT_HD double mean(const Summary& s) {
  if (undefined(s) || (s.positive_inf_count > 0 && s.negative_inf_count > 0)) return quiet_nan();
  if (s.inf_count() == 0) return s.mean;
  return s.positive_inf_count > 0 ? infinity() : -infinity();
}

DLINSPECT_HD double sample_std(const Summary& s) {
  if (s.count < 2 || s.finite_count() < s.count) return quiet_nan();
  return sqrt(s.m2 / static_cast<double>(s.count - 1));
}

DLINSPECT_HD double norm(const Summary& s, double of_finite_values) {
  if (s.nan_count > 0) return quiet_nan();
  return s.inf_count() > 0 ? infinity() : of_finite_values;
}

DLINSPECT_HD double l2_norm(const Summary& s) {
  return norm(s, hypot(sqrt(s.m2), s.mean * sqrt(static_cast<double>(s.count))));
}

DLINSPECT_HD double rms(const Summary& s) {
  return undefined(s) ? quiet_nan() : l2_norm(s) / sqrt(static_cast<double>(s.count));
}

DLINSPECT_HD double dynamic_range(const Summary& s) {
  if (undefined(s)) return quiet_nan();
  if (s.min_nonzero_abs == 0) return s.inf_count() > 0 ? quiet_nan() : 0;
  return log2_range(amax(s), s.min_nonzero_abs);
}

DLINSPECT_HD double percent(int64_t part, const Summary& s) {
  if (s.count == 0) return quiet_nan();
  return 100.0 * static_cast<double>(part) / static_cast<double>(s.count);
}

}  // namespace formula

// clang-format off
#define DLINSPECT_SUMMARY_STATS(X)                                                                \
  X(kMin,          "min",           kNeedExtremes,                    formula::minimum(s))        \
  X(kMax,          "max",           kNeedExtremes,                    formula::maximum(s))        \
  X(kMean,         "mean",          kNeedExtremes | kNeedMoments,     formula::mean(s))           \
  X(kStd,          "std",           kNeedExtremes | kNeedMoments,     formula::sample_std(s))     \
  X(kL1Norm,       "l1_norm",       kNeedExtremes | kNeedMoments,     formula::norm(s, s.abs_sum))\
  X(kL2Norm,       "l2_norm",       kNeedExtremes | kNeedMoments,     formula::l2_norm(s))        \
  X(kRms,          "rms",           kNeedExtremes | kNeedMoments,     formula::rms(s))            \
  X(kAmax,         "cur_amax",      kNeedExtremes,                    formula::amax(s))           \
  X(kDynamicRange, "dynamic_range", kNeedExtremes | kNeedSmallValues, formula::dynamic_range(s))  \
  X(kZeros,        "zeros%",        kNeedExtremes | kNeedSmallValues, formula::percent(s.zero_count, s)) \
  X(kNanCount,     "nan_count",     kNeedExtremes,                    s.nan_count)                \
  X(kInfCount,     "inf_count",     kNeedExtremes,                    s.inf_count())              \
  X(kNumel,        "numel",         kNeedCount,                       s.count)
// clang-format on

enum class StatKind : uint8_t {
#define DLINSPECT_ENUMERATOR(kind, name, needs, value) kind,
  DLINSPECT_SUMMARY_STATS(DLINSPECT_ENUMERATOR)
#undef DLINSPECT_ENUMERATOR
      kBlockRange,
  kHistogram,
};

struct SummaryStat {
  StatKind kind;
  const char* name;
  Needs needs;
};

// Indexed by StatKind.
inline constexpr SummaryStat kSummaryStats[] = {
#define DLINSPECT_ENTRY(kind, name, needs, value) {StatKind::kind, name, needs},
    DLINSPECT_SUMMARY_STATS(DLINSPECT_ENTRY)
#undef DLINSPECT_ENTRY
};

// A statistic of a particular state.
struct StatRef {
  StatKind kind;
  uint8_t block_index;  // for kBlockRange
};

inline Needs needs_of(StatRef stat) {
  if (stat.kind == StatKind::kBlockRange) return kNeedCount | need_block(stat.block_index);
  if (stat.kind == StatKind::kHistogram) return kNeedCount | kNeedExtremes | kNeedHistogram;
  return kNeedCount | kSummaryStats[static_cast<int>(stat.kind)].needs;
}

// The histogram is not one number: it is read from the state's words.
DLINSPECT_HD double evaluate(StatRef stat, const int64_t* state) {
  const Summary s = load_summary(state);
  switch (stat.kind) {
#define DLINSPECT_CASE(kind, name, needs, value) \
  case StatKind::kind: return static_cast<double>(value);
    DLINSPECT_SUMMARY_STATS(DLINSPECT_CASE)
#undef DLINSPECT_CASE
    case StatKind::kBlockRange:
      if (s.count > 0) return bit_cast<double>(state[block_range_word(stat.block_index)]);
      break;
    case StatKind::kHistogram: break;
  }
  return quiet_nan();
}

}  // namespace dlinspect
