#include "kernels/common/exchange.h"

#include <gtest/gtest.h>

#include <array>

#include "kernels/cpu/observe.h"
#include "tests/kernels/cases.h"

namespace dlinspect::testing {
namespace {

struct Rank {
  std::vector<double> values;
  int64_t copy = 0;
  int32_t tensor_parallel_size = 1;
};

struct Merged {
  std::vector<int64_t> state;
  std::array<int64_t, exchange::kThirdWords> holders;
  bool repeated;
};

constexpr StateSpec kSpec{kNeedCount | kNeedExtremes | kNeedMoments | kNeedSmallValues |
                          kNeedHistogram};

// Plays the three rounds for one slot, with the all-reduces done by hand.
Merged merge_ranks(const std::vector<Rank>& ranks, bool repeated = true) {
  std::vector<int64_t> first(exchange::kFirstWords, INT64_MIN);
  std::vector<double> second(exchange::kSecondWords + kHistogramBins);
  Merged merged{new_state(kSpec), {}, false};
  merged.holders.fill(INT64_MIN);
  for (int round = 0; round < 3; ++round) {
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      const auto& [values, copy, group_size] = ranks[rank];
      std::vector<int64_t> state = new_state(kSpec);
      cpu::observe(vector_of(DType::kFloat64, values).view(), state.data(), kSpec.shape(),
                   cpu::run_serially);
      const exchange::Entry entry{0, 0, 0, kSpec.shape(), copy, group_size, rank % group_size};
      auto own_first = first;
      std::vector<double> own_second(second.size());
      auto own_third = merged.holders;
      exchange::pack(
          {&entry, 1, rank, state.data(), own_first.data(), own_second.data(), own_third.data()},
          round, 0);
      std::ranges::transform(first, own_first, first.begin(), greater<int64_t>);
      std::ranges::transform(second, own_second, second.begin(), std::plus());
      std::ranges::transform(merged.holders, own_third, merged.holders.begin(), greater<int64_t>);
    }
  }
  exchange::unpack(kSpec.shape(), first.data(), second.data(), repeated, merged.state.data());
  merged.repeated = repeated;
  return merged;
}

void expect_merges_to(const std::vector<Rank>& ranks, const std::vector<double>& values) {
  EXPECT_EQ(differences(merge_ranks(ranks).state, kSpec, values, 1), "");
}

TEST(Exchange, UnevenAndEmptyShardsMergeToTheWhole) {
  for (const auto& [name, x] : value_cases(DType::kFloat32, 3000)) {
    SCOPED_TRACE(name);
    const std::vector<double> all = x.values();
    const auto part = [&](int begin, int end) { return Rank{{&all[begin], all.data() + end}}; };
    expect_merges_to({{}, part(0, 1), part(1, 1700), {}, part(1700, 3000)}, all);
  }
}

TEST(Exchange, OneCopyCountsEvenIfTheFirstRankHasNone) {
  expect_merges_to({{{}, 0}, {{1, 2}, 1}, {{1, 2}, 2}}, {1, 2});
  expect_merges_to({{{1}, 0}, {{2, 3}, 0}, {{1}, 2}, {{2, 3}, 2}}, {1, 2, 3});
}

TEST(Exchange, ACopyThatWentNonFiniteIsTheOneReported) {
  const std::vector<Rank> ranks = {{{1, 2}, 0}, {{1, 2}, 1}, {{1, NAN}, 2}};
  expect_merges_to(ranks, {1, NAN});
  EXPECT_EQ(merge_ranks(ranks).holders[exchange::kNanRank], -2);
}

TEST(Exchange, ActivationsRepeatedInEveryTensorParallelGroupCountOnce) {
  expect_merges_to({{{1, 2}, 0, 2}, {{1, 2}, 0, 2}, {{5}, 0, 2}, {{5}, 0, 2}}, {1, 2, 5});
  expect_merges_to({{{1, 2}, 0, 2}, {{1, 2}, 0, 2}, {{5}, 0, 2}, {{6}, 0, 2}}, {1, 2, 1, 2, 5, 6});
}

TEST(Exchange, ShardsThatTurnAllNanKeepTheVerdictOfAHealthyStep) {
  for (const double second_value : {2, 3}) {
    const bool repeated = merge_ranks({{{1, 2}, 0, 2}, {{1, second_value}, 0, 2}}).repeated;
    const Merged merged = merge_ranks({{{NAN}, 0, 2}, {{NAN}, 0, 2}}, repeated);
    EXPECT_EQ(load_summary(merged.state.data()).nan_count, second_value == 2 ? 1 : 2);
  }
}

TEST(Exchange, ACopyThatBlewUpShowsInTheExtremesAndLeavesTheMomentsAlone) {
  for (const double outlier : {1e30, -1e30}) {
    const Merged merged = merge_ranks({{{-1, -3}, 0}, {{-1, outlier}, 1}});
    EXPECT_EQ(evaluate({StatKind::kAmax, 0}, merged.state.data()), 1e30);
    EXPECT_DOUBLE_EQ(load_summary(merged.state.data()).mean, -2);
    EXPECT_DOUBLE_EQ(load_summary(merged.state.data()).m2, 2);
  }
}

TEST(Exchange, TheLowestHolderOfEachExtremeIsKept) {
  const Merged merged = merge_ranks({{{0}}, {{-3, 7}}, {{-4, 7, -INFINITY}}});
  EXPECT_EQ(merged.holders[exchange::kMaxRank], -1);
  EXPECT_EQ(merged.holders[exchange::kMinRank], -2);
  EXPECT_EQ(merged.holders[exchange::kNegativeInfRank], -2);
  EXPECT_EQ(merged.holders[exchange::kNanRank], exchange::kAbsent);
}

}  // namespace
}  // namespace dlinspect::testing
