#include "csrc/topology/layout.h"

#include <algorithm>
#include <set>
#include <utility>

#include "csrc/errors.h"
#include "csrc/text/numbers.h"
#include "csrc/text/words.h"

namespace dlinspect::topology {
namespace {

using std::to_string;

constexpr int64_t kMostRanks = int64_t{1} << 22;

int64_t typed_degree(const Degrees& degrees, Axis axis) {
  const std::array all = {degrees.tensor, degrees.context, degrees.expert, degrees.data,
                          degrees.pipeline};
  return all[static_cast<size_t>(axis)];
}

void complete_order(Degrees& degrees) {
  std::vector<Axis>& order = degrees.order;
  const auto place_of = [&](Axis axis) { return std::find(order.begin(), order.end(), axis); };
  // Experts are dealt out along the data axis, so an order that is silent on them means there.
  for (const Axis axis :
       {Axis::kTensor, Axis::kContext, Axis::kData, Axis::kPipeline, Axis::kExpert}) {
    if (place_of(axis) != order.end()) continue;
    if (axis != Axis::kExpert && typed_degree(degrees, axis) > 1) {
      throw InputError("--order leaves out " + axis_name(axis) + ", whose degree is " +
                       to_string(typed_degree(degrees, axis)) + "; add it, as in tp-cp-ep-dp-pp");
    }
    order.insert(place_of(axis == Axis::kExpert ? Axis::kData : Axis::kPipeline), axis);
  }
}

}  // namespace

std::string axis_name(Axis axis) {
  return std::array{"tp", "cp", "ep", "dp", "pp"}[static_cast<size_t>(axis)];
}

std::string axis_title(Axis axis) {
  return std::array{"TP", "CP", "EP", "DP", "PP"}[static_cast<size_t>(axis)];
}

std::vector<Axis> parse_order(std::string_view typed) {
  Words names;
  for (const Axis axis : kAxes) names.push_back(axis_name(axis));
  std::vector<Axis> order;
  for_each_part(typed, "-,", [&](std::string_view part) {
    const std::string name = lowercase(part);
    const auto known = std::find(names.begin(), names.end(), name);
    const auto axis = static_cast<Axis>(known - names.begin());
    if (known == names.end() || std::count(order.begin(), order.end(), axis) > 0) {
      throw InputError(quote(name) + (known == names.end() ? " is no axis" : " comes twice") +
                       "; write an order like tp-cp-ep-dp-pp");
    }
    order.push_back(axis);
  });
  return order;
}

Layout::Layout(Degrees degrees) : degrees_(std::move(degrees)) {
  int64_t ranks = 1;
  for (const int64_t factor :
       {degrees_.tensor, degrees_.context, degrees_.data, degrees_.pipeline}) {
    if (factor > kMostRanks / ranks) {
      throw InputError("tp*cp*pp*dp is more than " + format_count(kMostRanks) +
                       " ranks; check -t, -c, -p and -d");
    }
    ranks *= factor;
  }
  ranks_ = static_cast<int>(ranks);
  if (ranks % degrees_.ranks_per_host != 0) {
    throw InputError(describe_ranks() + " do not fill hosts of " +
                     to_string(degrees_.ranks_per_host) +
                     " accelerators; check the degrees and -n");
  }
  if (degrees_.expert_tensor == 0) degrees_.expert_tensor = degrees_.tensor;
  const int64_t per_stage = ranks / degrees_.pipeline;
  if (per_stage % degrees_.expert_tensor != 0 ||
      per_stage / degrees_.expert_tensor % degrees_.expert != 0) {
    throw InputError("ep*expert_tp = " + to_string(degrees_.expert) + "*" +
                     to_string(degrees_.expert_tensor) + " does not divide a stage's tp*cp*dp = " +
                     to_string(per_stage) + " ranks; check -e and --expert-tp-degree");
  }
  complete_order(degrees_);
}

int Layout::degree(Axis axis) const { return static_cast<int>(typed_degree(degrees_, axis)); }

std::string Layout::describe_ranks() const {
  const bool has_context = degrees_.context > 1;
  return (has_context ? "tp*cp*pp*dp = " : "tp*pp*dp = ") + to_string(degrees_.tensor) + "*" +
         (has_context ? to_string(degrees_.context) + "*" : "") + to_string(degrees_.pipeline) +
         "*" + to_string(degrees_.data) + " = " + count_of(ranks_, "rank");
}

std::string Layout::describe_need() const {
  return describe_ranks() + " at " + to_string(ranks_per_host()) + " per host need " +
         count_of(slots(), "host");
}

// As in Megatron-Core, expert layers number the same ranks on a second grid. It has no context
// axis, and its data axis takes what the others leave.
int Layout::stride(Axis axis) const {
  Degrees grid = degrees_;
  if (axis == Axis::kExpert) {
    grid.tensor = grid.expert_tensor;
    grid.context = 1;
    grid.data = ranks_ / (grid.tensor * grid.expert * grid.pipeline);
  } else {
    grid.expert = 1;
  }
  int64_t stride = 1;
  for (size_t at = 0; grid.order[at] != axis; ++at) stride *= typed_degree(grid, grid.order[at]);
  return static_cast<int>(stride);
}

std::vector<std::vector<int>> Layout::groups(Axis axis) const {
  const int step = stride(axis);
  const int span = step * degree(axis);
  std::set<std::vector<int>> distinct;
  std::vector<int> slots;
  for (int block = 0; block < ranks_; block += span) {
    for (int first = block; first < block + step; ++first) {
      slots.clear();
      for (int rank = first; rank < block + span; rank += step) {
        const int slot = rank / ranks_per_host();
        if (slots.empty() || slots.back() != slot) slots.push_back(slot);
      }
      distinct.insert(slots);
    }
  }
  return {distinct.begin(), distinct.end()};
}

int Layout::stage(int slot) const {
  return slot * ranks_per_host() / stride(Axis::kPipeline) % degree(Axis::kPipeline);
}

}  // namespace dlinspect::topology
