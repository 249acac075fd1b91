// What `dlinspect plan` found, and the two ways to print it.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "csrc/planner/estimate.h"
#include "csrc/planner/runs.h"
#include "csrc/planner/search.h"
#include "csrc/throughput/utilisation.h"

namespace dlinspect::cli {

inline constexpr double kGib = 0x1p30;

struct PlanResult {
  planner::Plan plan;  // after a search, with the best layout
  planner::Blocks blocks;
  planner::Estimate estimate;
  model::AttentionCount attention_count = model::AttentionCount::kFull;
  std::optional<double> measured_s;  // that it was calibrated to
  std::optional<planner::Ranking> ranking;
  Words warnings;

  [[nodiscard]] double mfu(double step_s) const {
    return planner::mfu(plan, step_s, attention_count);
  }
  [[nodiscard]] double tokens_per_s() const {
    return static_cast<double>(plan.global_batch) * plan.seq_len / estimate.step_s;
  }
  [[nodiscard]] double tokens_per_day() const {
    return throughput::kSecondsPerDay * tokens_per_s();
  }
  [[nodiscard]] const planner::ExpectedError& expected_error() const {
    return plan.model.experts.count > 0 ? plan.constants.expert_error : plan.constants.dense_error;
  }
};

struct PartName {
  const char* key;
  const char* label;
};

inline constexpr std::array<PartName, planner::kParts> kPartNames = {{
    {"matmul", "Matrix products"},
    {"attention", "Attention"},
    {"memory_bound", "Memory-bound kernels"},
    {"recompute", "Recomputation"},
    {"host", "Waiting for the host"},
    {"tensor_parallel", "TP communication"},
    {"context_parallel", "CP communication"},
    {"expert_parallel", "EP communication"},
    {"pipeline_sends", "Pipeline sends"},
    {"bubble", "Pipeline bubble"},
    {"data_parallel", "DP communication"},
    {"between_sites", "Between sites"},
    {"optimizer", "Optimizer"},
    {"jitter", "Waiting for the slowest GPU"},
}};

void print_plan_text(const PlanResult& result, bool with_layer);
void print_plan_json(const PlanResult& result);

// An estimate for each run.
void print_runs_text(std::span<const planner::Run> runs,
                     std::span<const planner::Estimate> estimates);
void print_runs_json(std::span<const planner::Run> runs,
                     std::span<const planner::Estimate> estimates);

}  // namespace dlinspect::cli
