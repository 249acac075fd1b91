#include "torch_ops/capture/capture.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "csrc/capture/readout.h"
#include "torch_ops/capture/rendezvous.h"

namespace dlinspect::capture {
namespace {

using record::seconds_since_epoch;
using record::StepRecord;

// For the alarm of a config that seldom writes.
constexpr int64_t kMostStepsBetweenAlarmChecks = 100;

Decision settle(const config::Config& config, const Selection& selection,
                const CaptureOptions& options) {
  Offer offer = make_offer(config, selection);
  offer.settings.push_back(fmt::format("start_step={}", options.start_step));
  offer.settings.push_back(fmt::format("per_rank={}", options.per_rank));
  offer.settings.push_back(
      fmt::format("on_nonfinite={}", options.has_alarm ? "raise or callback" : "warn or ignore"));
  offer.settings.push_back(fmt::format("sync={}", options.sync));
  const auto begin_part = [&] { return record::begin_part(options.log_dir, options.start_step); };
  if (options.group) return agree({options.group->name, begin_part, options.on_delay}, offer);
  Decision decision = decide({{0, offer}});
  decision.part = begin_part();
  return decision;
}

std::vector<size_t> locate(const std::vector<SlotRequest>& wanted, const Plan& plan) {
  std::map<std::tuple<std::string_view, TensorKind, int64_t>, size_t> index_of;
  for (size_t i = 0; i < plan.slots().size(); ++i) {
    index_of[{plan.slots()[i].layer, plan.slots()[i].tensor, plan.slots()[i].cast}] = i;
  }
  std::vector<size_t> indices;
  indices.reserve(wanted.size());
  for (const SlotRequest& slot : wanted)
    indices.push_back(index_of.at({slot.layer, slot.tensor, slot.cast}));
  return indices;
}

std::vector<Download> download_all(const std::vector<at::Tensor>& tensors) {
  return {tensors.begin(), tensors.end()};
}

}  // namespace

Capture::Capture(config::Config config, const Selection& selection, Words layer_names,
                 const CaptureOptions& options)
    : own_rank_(options.rank), sync_(options.sync), step_(options.start_step) {
  const Decision decision = settle(config, selection, options);
  is_first_ = options.group_rank == 0;
  if (is_first_) {
    for (const Words& some : {config.warnings, selection.warnings, decision.warnings}) {
      warnings_.insert(warnings_.end(), some.begin(), some.end());
    }
  }
  reading_ = std::make_shared<Reading>(std::move(config), decision.slots, std::move(layer_names));
  local_slots_ = locate(selection.slots, reading_->plan);
  run_folder_ = decision.part.run;
  amax_sites_ = decision.amax_sites;
  if (options.group) {
    rank_merge_.emplace(reading_->plan, *options.group, options.rank.value_or(0));
    records_unmerged_ = options.per_rank;
    reads_merged_ = options.group_rank == 0 || options.has_loggers;
    // Equal summaries must be telling; see Note [Repeated activations].
    if (options.group->tensor_parallel_size > 1) extra_needs_ = kNeedExtremes | kNeedMoments;
  }
  arenas_ = std::make_unique<Arenas>(reading_->plan);
  due_ = reading_->plan.due_at(step_);
  open_gates();
  open_writer(decision.part, options);
  open_lookout(options);
}

void Capture::open_writer(const record::Part& part, const CaptureOptions& options) {
  record::WriterOptions writing;
  writing.header = {options.start_step, options.group_size};
  if (options.group_rank == 0) writing.merged_file = part.file(std::nullopt);
  if (own_rank_) writing.rank_file = part.file(own_rank_);
  writing.expects_rank_records = records_unmerged_;
  writing.has_loggers = options.has_loggers;
  writing.loggers_take_rank_records = own_rank_ && !options.group;
  writer_ = std::make_unique<record::Writer>(writing);
}

void Capture::open_lookout(const CaptureOptions& options) {
  // The plan lists the first rank's slots first.
  const auto stage = static_cast<int64_t>(local_slots_.empty() ? 0 : local_slots_.front());
  const LookoutOptions looking{
      .sentinel = {own_rank_.has_value(), stage, options.sync && options.has_alarm},
      .rank = own_rank_,
      .warns = options.warns_of_origins};
  lookout_ = std::make_unique<Lookout>(std::shared_ptr<const Plan>(reading_, &reading_->plan),
                                       *writer_, looking);
  if (!options.has_alarm) return;
  alarm_.emplace(AlarmOptions{options.group, options.group_rank, options.group_size, options.sync});
}

bool Capture::is_due(size_t slot) const {
  const Slot& asked = reading_->plan.slots().at(slot);
  const bool is_always_open = sync_ && asked.cast == 0 && !config::is_of_optimizer(asked.tensor);
  return is_always_open || any_due(asked.rules, due_);
}

void Capture::set_copy(size_t slot, int64_t copy) {
  if (rank_merge_) rank_merge_->set_copy(slot, copy);
}

void Capture::set_placed(size_t slot) {
  if (rank_merge_) rank_merge_->set_repeats(slot, 1, 0);
}

void Capture::open_gates() {
  const Plan& plan = reading_->plan;
  const DueRules written = plan.written_of(due_);
  std::vector<int64_t> arena = plan.fresh_arena(due_, extra_needs_);
  any_slot_open_ = any_slot_written_ = false;
  for (size_t i = 0; i < plan.slots().size(); ++i) {
    const Slot& slot = plan.slots()[i];
    if (!is_due(i)) continue;
    any_slot_open_ = true;
    any_slot_written_ |= any_due(slot.rules, written);
    if (sync_ && slot.cast == 0) arena[slot.offset + kGateWord] |= kNeedCount | kNeedExtremes;
  }
  arenas_->set_fresh(std::move(arena));
}

bool Capture::end_step(const std::optional<at::Tensor>& loss_scale) {
  ArrivingStep own{step_, seconds_since_epoch(), due_, {}, {}, std::exchange(scalars_, {})};
  if (any_slot_open_) {
    own.arenas = download_all(arenas_->tensors());
    if (loss_scale) own.loss_scale.emplace(loss_scale->to(at::kDouble));
  }
  std::optional<record::Origin> origin;
  if (any_slot_written_ && records_unmerged_) {
    origin = lookout_->add_before_line(own);
  } else {
    lookout_->add(own);
  }
  if (any_slot_written_) submit_statistics(own, std::move(origin));
  submit_scalars(own);
  if (sync_) lookout_->wait_for_all();
  if (alarm_) {
    const std::vector<at::Tensor> arenas = arenas_->tensors();
    const bool may_ask = any_slot_written_ || step_ % kMostStepsBetweenAlarmChecks == 0;
    auto rung =
        alarm_->check(*lookout_, may_ask, arenas.empty() ? at::kCPU : arenas.back().device());
    if (!rung_alarm_) rung_alarm_ = std::move(rung);
  }

  DueRules next = reading_->plan.due_at(++step_);
  const bool changes = next != due_;
  if (changes) {
    due_ = std::move(next);
    open_gates();
  } else if (any_slot_open_) {
    arenas_->clear();
  }
  return changes;
}

void Capture::check_alarm_at_end() {
  const std::optional<Alarm> alarm = std::exchange(alarm_, std::nullopt);
  if (!alarm) return;
  flush(/*is_last=*/false);
  auto rung = alarm->check_at_end(*lookout_);
  if (!rung_alarm_) rung_alarm_ = std::move(rung);
}

void Capture::log(std::string name, const at::Tensor& value, int64_t step) {
  if (step == step_) {
    scalars_.add(std::move(name), value);
    return;
  }
  ArrivingStep earlier{step, seconds_since_epoch()};
  earlier.scalars.add(std::move(name), value);
  submit_scalars(earlier);
  lookout_->add(std::move(earlier));
}

bool Capture::flush(bool is_last) {
  if (is_last)
    submit_scalars(
        {.step = step_, .time = seconds_since_epoch(), .scalars = std::exchange(scalars_, {})});
  // The writer gives up on a GPU that does not answer, where the lookout would wait for ever.
  writer_->submit([last = lookout_->last_downloads()](Words& /*warnings*/) {
    for (const Download& download : last) download.wait();
    return std::vector<StepRecord>();
  });
  const bool drained = writer_->flush();
  return lookout_->look_at_arrivals() ? writer_->flush() : drained;
}

// A model that is spread over several devices of one rank is joined on the host, which waits.
at::Tensor Capture::single_arena() {
  const std::vector<at::Tensor> arenas = arenas_->tensors();
  if (arenas.size() == 1) return arenas.front();
  std::vector<at::Tensor> on_host;
  on_host.reserve(arenas.size());
  for (const at::Tensor& arena : arenas) on_host.push_back(arena.cpu());
  return upload(join_devices(reading_->plan, download_all(on_host)), at::kCPU);
}

void Capture::submit_statistics(const ArrivingStep& own, std::optional<record::Origin> origin) {
  std::optional<RankMerge::Rounds> rounds;
  if (rank_merge_) rounds = rank_merge_->merge(single_arena());
  if (!reads_merged_) rounds.reset();
  if (!rounds && !records_unmerged_) return;

  writer_->submit([reading = reading_, layout = rank_merge_ ? rank_merge_->layout() : nullptr,
                   rounds, arenas = own.arenas, origin = std::move(origin),
                   records_unmerged = records_unmerged_, scale = own.loss_scale,
                   due = reading_->plan.written_of(own.due), step = own.step, time = own.time,
                   rank = own_rank_, is_first = is_first_](Words& warnings) {
    std::optional<double> loss_scale;
    if (scale) loss_scale = scale->get<double>().front();
    std::vector<StepRecord> records;
    const auto add_record = [&](std::optional<int64_t> label, std::span<const int64_t> arena,
                                std::span<const int64_t> third_round) {
      if (is_first && records.empty()) {
        if (auto warning = reading->silent_slots.check(step, due, arena))
          warnings.push_back(*warning);
      }
      const Readout readout{arena, loss_scale.value_or(1), third_round};
      records.push_back({step, time, label, read_slots(reading->plan, due, readout), {}});
      records.back().loss_scale = loss_scale;
    };
    if (rounds) {
      add_record(std::nullopt,
                 layout->unpack(rounds->first.get<int64_t>(), rounds->second.get<double>()),
                 rounds->third.get<int64_t>());
    }
    const std::vector<int64_t> own_arena = join_devices(reading->plan, arenas);
    if (records_unmerged) {
      add_record(rank, own_arena, {});
      records.back().origin = origin;
    }
    if (is_first && !reading->has_written_order) {
      records.front().order = diagnose::order_of_calls(reading->plan, own_arena);
      reading->has_written_order = !records.front().order.empty();
    }
    return records;
  });
}

// They are not merged: the first rank's stand for a group, and the others' go to their own files.
void Capture::submit_scalars(const ArrivingStep& own) {
  if (own.scalars.empty()) return;
  writer_->submit([step = own.step, time = own.time, scalars = own.scalars,
                   rank = rank_merge_ && is_first_ ? std::nullopt : own_rank_](Words&) {
    return std::vector<StepRecord>{{step, time, rank, {}, scalars.means()}};
  });
}

void Capture::note_skip(int64_t step, const at::Tensor& found_inf) {
  if (rank_merge_ && !reads_merged_) return;
  writer_->submit([step, found = Download(found_inf.to(at::kDouble)), time = seconds_since_epoch(),
                   rank = rank_merge_ ? std::nullopt : own_rank_](Words& /*warnings*/) {
    StepRecord record{step, time, rank, {}, {}};
    if (found.get<double>().front() != 0) record.scalars.push_back({"skipped", 1, std::nullopt});
    return std::vector{record};
  });
}

void Capture::note_scalars(int64_t step, Words names, const at::Tensor& values) {
  const bool is_merged_file = rank_merge_ && is_first_;
  if (!is_merged_file && !records_unmerged_) return;
  writer_->submit([step, names = std::move(names), values = Download(values.to(at::kDouble)),
                   time = seconds_since_epoch(),
                   rank = is_merged_file ? std::nullopt : own_rank_](Words& /*warnings*/) {
    StepRecord record{step, time, rank, {}, {}};
    const std::span<const double> value = values.get<double>();
    for (size_t i = 0; i < names.size(); ++i) record.scalars.push_back({names[i], value[i], {}});
    return std::vector{record};
  });
}

Words Capture::take_warnings() {
  Words warnings = std::exchange(warnings_, {});
  for (std::string& warning : writer_->take_warnings()) warnings.push_back(std::move(warning));
  return warnings;
}

}  // namespace dlinspect::capture
