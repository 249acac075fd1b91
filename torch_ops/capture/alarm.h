// Brings all ranks to one origin at one step, so that they can raise together. A rank that raised
// alone would leave the others waiting in a collective.
#pragma once

#include <cstdint>
#include <optional>

#include "csrc/record/step_record.h"
#include "torch_ops/capture/lookout.h"
#include "torch_ops/capture/rank_merge.h"

namespace dlinspect::capture {

struct AlarmOptions {
  std::optional<GroupOptions> group;  // none if this process decides on its own
  int64_t group_rank = 0;
  int64_t group_size = 1;
  bool sync = false;
};

class Alarm {
 public:
  // With a group, straight after the ranks have agreed on their slots.
  explicit Alarm(AlarmOptions options);

  // Call it after each step. With a group it is collective if `may_ask`, and once more if a rank
  // has said yes. Returns the line of the origin that came first on any rank.
  std::optional<record::StepRecord> check(Lookout& lookout, bool may_ask, at::Device model_device);

  // The same for the steps since the last `check` that asked, when no more will come. It is no
  // collective, since ranks need not end together; see `adjourn`.
  std::optional<record::StepRecord> check_at_end(Lookout& lookout) const;

 private:
  [[nodiscard]] Download summed(const GroupOptions& group, std::span<const int64_t> words) const;
  std::optional<record::StepRecord> elect(const GroupOptions& group, Lookout& lookout) const;

  AlarmOptions options_;
  int64_t meeting_ = 0;
  at::Device model_device_ = at::kCPU;
  std::optional<Download> answer_;  // from a GPU it is read a step later, when it costs no wait
};

}  // namespace dlinspect::capture
