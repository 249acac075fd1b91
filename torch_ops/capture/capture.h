// One attachment's way from states on the device to the writer: the native half of an Inspector.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "csrc/capture/agreement.h"
#include "csrc/capture/plan.h"
#include "csrc/capture/silent_slots.h"
#include "csrc/record/writer.h"
#include "torch_ops/capture/alarm.h"
#include "torch_ops/capture/arenas.h"
#include "torch_ops/capture/lookout.h"
#include "torch_ops/capture/rank_merge.h"

namespace dlinspect::capture {

struct CaptureOptions {
  std::filesystem::path log_dir;
  int64_t start_step = 0;
  bool has_loggers = false;

  std::optional<int64_t> rank;        // in the world; none in a single process
  std::optional<GroupOptions> group;  // none if this process logs on its own
  int64_t group_rank = 0;
  int64_t group_size = 1;
  bool per_rank = false;  // with a group: also record each rank's own values
  std::function<void(const std::string&)> on_delay;

  bool warns_of_origins = true;
  bool has_alarm = false;  // see Alarm
  bool sync = false;       // every step is watched, and waited for
};

class Capture {
 public:
  // With a group, every rank of it must make one.
  Capture(config::Config config, const Selection& selection, Words layer_names,
          const CaptureOptions& options);

  // The plan's slot for each of the selection's, which under a group are only some of them.
  [[nodiscard]] const std::vector<size_t>& local_slots() const { return local_slots_; }
  [[nodiscard]] const std::filesystem::path& run_folder() const { return run_folder_; }
  // Of all ranks, each with the ceiling of its scale.
  [[nodiscard]] const std::map<std::string, float>& amax_sites() const { return amax_sites_; }
  [[nodiscard]] int64_t step() const { return step_; }
  [[nodiscard]] bool is_due(size_t slot) const;

  Arenas& arenas() { return *arenas_; }
  record::Writer& writer() { return *writer_; }
  void set_copy(size_t slot, int64_t copy);
  // Says that a slot holds DTensors, whose shards are never to be taken for repeats.
  void set_placed(size_t slot);

  // Hands the step to the writer and opens the next. Returns whether other slots are due now.
  // With a group it is collective if anything is to be written.
  bool end_step(const std::optional<at::Tensor>& loss_scale);

  // Gives the alarm its last chance, when all ranks have ended their last step.
  void check_alarm_at_end();

  // The origin for which all ranks' alarms have gone off, once.
  std::optional<record::StepRecord> take_alarm() {
    return std::exchange(rung_alarm_, std::nullopt);
  }

  // One of the user's own scalars, of the step under way or of an earlier one.
  void log(std::string name, const at::Tensor& value, int64_t step);

  // Returns as Writer::flush does. With `is_last`, the scalars of an unfinished step are written
  // too.
  bool flush(bool is_last);

  // Records that `step` was skipped, if `found_inf` turns out not to be 0.
  void note_skip(int64_t step, const at::Tensor& found_inf);

  // Records values of the step as a whole. They are not merged: the first rank's stand for a group.
  void note_scalars(int64_t step, Words names, const at::Tensor& values);

  Words take_warnings();
  Words take_origin_warnings() { return lookout_->take_warnings(); }

 private:
  // What the writer's jobs use. They may outlive this object.
  struct Reading {
    Reading(config::Config config, std::span<const SlotRequest> slots, Words layer_names)
        : plan(std::move(config), slots, /*latches=*/true),
          silent_slots(plan, std::move(layer_names)) {}
    Plan plan;
    SilentSlots silent_slots;
    bool has_written_order = false;
  };

  void open_writer(const record::Part& part, const CaptureOptions& options);
  void open_lookout(const CaptureOptions& options);
  void open_gates();
  void submit_statistics(const ArrivingStep& own, std::optional<record::Origin> origin);
  void submit_scalars(const ArrivingStep& own);
  at::Tensor single_arena();

  std::shared_ptr<Reading> reading_;
  std::vector<size_t> local_slots_;
  std::filesystem::path run_folder_;
  std::map<std::string, float> amax_sites_;
  Words warnings_;
  std::optional<int64_t> own_rank_;  // the label of unmerged records
  bool records_unmerged_ = true;
  bool reads_merged_ = false;
  bool is_first_ = true;  // of its group
  bool sync_ = false;
  Needs extra_needs_ = 0;

  int64_t step_;
  DueRules due_;
  bool any_slot_open_ = false;
  bool any_slot_written_ = false;
  LoggedScalars scalars_;
  std::unique_ptr<Arenas> arenas_;
  std::optional<RankMerge> rank_merge_;
  std::unique_ptr<record::Writer> writer_;
  std::unique_ptr<Lookout> lookout_;
  std::optional<Alarm> alarm_;
  std::optional<record::StepRecord> rung_alarm_;
};

}  // namespace dlinspect::capture
