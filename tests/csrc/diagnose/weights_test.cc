#include <algorithm>
#include <cmath>

#include "tests/csrc/diagnose/chain.h"

namespace dlinspect::diagnose {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Each weight gains a little, and that of `layer` ends `factor` times as large.
void train_weights(Cell& cell, int layer, double factor) {
  const double progress = std::min(static_cast<double>(cell.step) / 25, 1.0);
  if (cell.tensor != "weight") return;
  cell.rms += cell.layer * 1e-4;  // equal ones would count as tied
  cell.rms *= 1 + progress * (cell.layer == layer ? factor - 1 : 0.05);
}

TEST_F(Rules, AHeadMayOutgrowTheOtherWeightsButAnInnerOneMayNot) {
  const auto growing = [&](int layer, double factor) {
    return findings([&](Cell& cell) { train_weights(cell, layer, factor); });
  };
  EXPECT_THAT(growing(5, 15), ElementsAre("note growth 5 weight 1"));
  EXPECT_THAT(growing(5, 100), ElementsAre("warning growth 5 weight 1"));
  EXPECT_THAT(growing(5, 3), IsEmpty());
  EXPECT_THAT(growing(2, 3), ElementsAre("warning growth 2 weight 3"));
}

TEST_F(Rules, AWeightThatMerelyStartsSmallMayCatchUp) {
  EXPECT_THAT(findings([](Cell& cell) {
                train_weights(cell, 2, 3);
                if (cell.is(2, "weight")) cell.rms /= 10;
              }),
              IsEmpty());
}

TEST_F(Rules, AWeightIsDatedByWhatItDoesInStepsThatLackIt) {
  EXPECT_THAT(findings([](Cell& cell) {
                if (cell.step >= 43 && (cell.is(2, "weight") || cell.is_after(2))) cell.rms *= 100;
                cell.is_written = cell.tensor != "weight" || cell.step % 10 == 0;
              }),
              ElementsAre("warning growth 2 weight 43"));
}

TEST_F(Rules, AWildElementIsNamedFromTheFirstStepButALargeWeightIsNot) {
  const auto with_weight = [&](double peak, double rms) {
    return findings([&](Cell& cell) {
      if (cell.tensor != "weight") return;
      cell.more = {{"numel", 1024}, {"cur_amax", cell.layer == 2 ? peak : 0.3}};
      if (cell.layer == 2) cell.rms = rms;
    });
  };
  EXPECT_THAT(with_weight(1e4, 1e4 / 32), ElementsAre("warning growth 2 weight 0"));
  EXPECT_THAT(with_weight(100, std::hypot(100.0 / 32, 0.1)),
              ElementsAre("warning growth 2 weight 0"));
  EXPECT_THAT(with_weight(100, 20), IsEmpty());
}

TEST_F(Rules, AWildElementInOneRanksCopyNamesThatRank) {
  EXPECT_THAT(findings([](Cell& cell) {
                if (cell.step >= 17 && cell.is_after(2)) cell.rms *= 1000;
                if (cell.tensor != "weight") return;
                const bool is_wild = cell.layer == 2 && cell.step >= 17;
                cell.more = {{"numel", 1024}, {"max", is_wild ? 1e4 : 0.3, is_wild ? 1 : 0}};
              }),
              ElementsAre("warning growth 2 weight 17"));
  EXPECT_EQ(report.findings.at(0).rank, 1);
}

TEST_F(Rules, AnUpdateRatioIsHeldAgainstItsPeersAndAStartAtZero) {
  tensors = {"update"};
  stat = "update_ratio";
  const auto with_ratio = [&](const std::function<double(double)>& ratio_at) {
    return findings([&](Cell& cell) { cell.rms = cell.layer == 2 ? ratio_at(cell.step) : 0.003; });
  };
  EXPECT_THAT(with_ratio([](double step) { return step < 20 ? 0.003 : 0.2; }),
              ElementsAre("warning growth 2 update 20"));
  EXPECT_THAT(with_ratio([](double step) { return 2 / (step + 1); }), IsEmpty());
  EXPECT_THAT(findings([](Cell& cell) { cell.rms = 0.2; }), IsEmpty());
}

}  // namespace
}  // namespace dlinspect::diagnose
