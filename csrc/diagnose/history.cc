#include "csrc/diagnose/history.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

namespace dlinspect::diagnose {
namespace {

// All series together get this many points, unless that leaves each with too few to be of use.
constexpr size_t kPointBudget = 4'000'000;
constexpr size_t kFewestPoints = 16;
constexpr size_t kMostPoints = 512;
// The rules read magnitudes and scalars, which therefore get more.
constexpr size_t kFavour = 4;
constexpr size_t kMostTimings = 512;

size_t points_for(size_t series_count) {
  return std::clamp(kPointBudget / std::max<size_t>(series_count, 1), kFewestPoints, kMostPoints);
}

// The rows of a slot from which its magnitude follows.
struct MagnitudeRows {
  enum Name : uint8_t { kMin, kMax, kMean, kStd, kL2, kNumel, kRms, kAmax, kL1, kNames };
  static constexpr std::array<std::string_view, kNames> kSpellings = {
      "min", "max", "mean", "std", "l2_norm", "numel", "rms", "cur_amax", "l1_norm"};

  explicit MagnitudeRows(const record::SlotRecord& slot) {
    for (const record::Value& value : slot.values) {
      const auto name = std::ranges::find(kSpellings, value.stat) - kSpellings.begin();
      if (name < kNames) rows[name] = &value;
    }
  }

  [[nodiscard]] std::optional<double> rms() const {
    if (rows[kRms] != nullptr) return rows[kRms]->value;
    if (rows[kL2] != nullptr && rows[kNumel] != nullptr && rows[kNumel]->value > 0) {
      return rows[kL2]->value / std::sqrt(rows[kNumel]->value);
    }
    if (rows[kMean] == nullptr || rows[kStd] == nullptr) return std::nullopt;
    // The spread of one value is NaN.
    const double spread = std::isnan(rows[kStd]->value) ? 0 : rows[kStd]->value;
    return std::hypot(rows[kMean]->value, spread);
  }

  // An empty `name` is set to that of the best measure at hand.
  [[nodiscard]] std::optional<double> size(std::string& name) const {
    if (name.empty() || name == kSpellings[kRms]) {
      const std::optional<double> size = rms();
      if (size && name.empty()) name = kSpellings[kRms];
      if (!name.empty()) return size;
    }
    for (const Name other : {kL2, kStd, kL1}) {
      if (rows[other] == nullptr) continue;
      if (name.empty()) name = kSpellings[other];
      if (name == kSpellings[other]) return rows[other]->value;
    }
    return std::nullopt;
  }

  [[nodiscard]] const record::Value* extreme() const {
    if (rows[kAmax] != nullptr) return rows[kAmax];
    if (rows[kMin] == nullptr || rows[kMax] == nullptr) return rows[kMax];
    return -rows[kMin]->value > rows[kMax]->value ? rows[kMin] : rows[kMax];
  }

  std::array<const record::Value*, kNames> rows{};
};

void add_bins(std::vector<record::ExponentBin>& sum, const std::vector<record::ExponentBin>& bins) {
  for (const auto& [exponent, count] : bins) {
    auto bin = std::ranges::lower_bound(sum, exponent, {}, &record::ExponentBin::exponent);
    if (bin == sum.end() || bin->exponent != exponent) bin = sum.insert(bin, {exponent, 0});
    if (__builtin_add_overflow(bin->count, count, &bin->count)) bin->count = INT64_MAX;
  }
}

[[gnu::always_inline]] inline void prefetch_series(const SlotHistory& slot) {
  slot.size.prefetch();
  slot.peak.prefetch();
  for (const NamedSeries& stat : slot.stats) stat.series.prefetch();
}

void keep_worse(StepTiming& kept, StepTiming other) {
  if (other.worst_slowdown() > kept.worst_slowdown()) kept = std::move(other);
}

}  // namespace

const Series* SlotHistory::stat(std::string_view name) const {
  const auto found = std::ranges::find(stats, name, &NamedSeries::name);
  return found == stats.end() ? nullptr : &found->series;
}

const Series& SlotHistory::magnitude() const {
  return peak.count() > 4 * size.count() ? peak : size;
}

std::string_view SlotHistory::magnitude_name() const {
  return &magnitude() == &peak ? std::string_view("largest magnitude") : size_name;
}

void HistoryBuilder::take(const record::StepRecord& line) {
  const bool is_first = history_.last_step < history_.first_step;
  history_.first_step = is_first ? line.step : std::min(history_.first_step, line.step);
  history_.last_step = is_first ? line.step : std::max(history_.last_step, line.step);
  history_.has_ranks |= line.rank.has_value();
  for (const record::Call& call : line.order) {
    calls_.try_emplace({call.layer, call.tensor}, std::ssize(calls_));
    types_.try_emplace(call.layer, call.type);
  }

  auto expected = slots_.begin();
  for (const record::SlotRecord& rows : line.slots) {
    // A new layer that opens a line is one of a later pipeline stage.
    const bool opens_line = &rows == line.slots.data();
    if (opens_line && !slots_by_layer_.contains(rows.layer)) expected = slots_.end();
    expected = find_slot(rows, expected);
    Slot& slot = *expected++;
    if (expected != slots_.end()) prefetch_series(expected->history);
    take_slot(line, rows, slot);
  }

  // Scalars are few, so a large model need not coarsen the loss.
  const size_t capacity =
      kFavour * points_for(std::min(series_count_, 8 * kFavour * history_.scalars.size()));
  for (const record::Value& scalar : line.scalars) {
    const auto [index, is_new] = scalars_by_name_.try_emplace(scalar.stat, history_.scalars.size());
    if (is_new) {
      history_.scalars.push_back({scalar.stat, {}});
      series_count_ += kFavour;
    }
    history_.scalars[index->second].series.add(line.step, scalar.value, line.rank, capacity);
  }
  if (line.loss_scale) history_.loss_scale.add(line.step, *line.loss_scale, std::nullopt, capacity);
  take_verdicts(line);
}

// Lines mostly repeat their slots in one order. A new slot goes where its line puts it.
HistoryBuilder::Place HistoryBuilder::find_slot(const record::SlotRecord& slot, Place expected) {
  if (expected != slots_.end() && expected->history.tensor == slot.tensor &&
      expected->history.layer == slot.layer) {
    return expected;
  }
  std::vector<Place>& of_layer = slots_by_layer_[slot.layer];
  for (const Place place : of_layer) {
    if (place->history.tensor == slot.tensor) return place;
  }
  if (!of_layer.empty()) expected = of_layer.back();
  while (expected != slots_.end() && expected != slots_.begin() &&
         std::prev(expected)->history.layer == expected->history.layer) {
    ++expected;
  }
  while (expected != slots_.end() && expected->history.layer == slot.layer) ++expected;
  series_count_ += 2 * kFavour;
  return of_layer.emplace_back(slots_.insert(expected, Slot{{slot.layer, slot.tensor}}));
}

Series& HistoryBuilder::series_named(std::vector<NamedSeries>& all, const std::string& name,
                                     size_t expected) {
  if (expected < all.size() && all[expected].name == name) return all[expected].series;
  const auto found = std::ranges::find(all, name, &NamedSeries::name);
  if (found != all.end()) return found->series;
  ++series_count_;
  return all.emplace_back(NamedSeries{name, {}}).series;
}

void HistoryBuilder::take_slot(const record::StepRecord& line, const record::SlotRecord& rows,
                               Slot& slot) {
  SlotHistory& history = slot.history;
  const size_t capacity = points_for(series_count_);
  slot.has_merged_rows |= !line.rank;
  const bool is_pooled = !line.rank || !slot.has_merged_rows;

  const MagnitudeRows magnitude(rows);
  const record::Value* extreme = magnitude.extreme();
  const auto holder = line.rank || extreme == nullptr ? line.rank : extreme->source_rank;
  history_.has_ranks |= holder.has_value();
  if (extreme != nullptr) {
    history.peak.add(line.step, std::abs(extreme->value), holder, kFavour * capacity);
  }
  // One rank's norm is no match for that of all.
  const auto size = magnitude.size(history.size_name);
  if (size && (is_pooled || !history.size_name.ends_with("_norm"))) {
    history.size.add(line.step, *size, holder, kFavour * capacity);
  }
  if (!is_pooled) return;

  for (size_t i = 0; i < rows.values.size(); ++i) {
    const record::Value& value = rows.values[i];
    series_named(history.stats, value.stat, i)
        .add(line.step, value.value, line.rank ? line.rank : value.source_rank, capacity);
  }
  if (!rows.histogram || rows.histogram->empty()) return;
  if (line.step > history.last_histogram_step) history.last_histogram.clear();
  if (line.step >= history.last_histogram_step) {
    history.last_histogram_step = line.step;
    add_bins(history.last_histogram, *rows.histogram);
  }
}

void HistoryBuilder::take_verdicts(const record::StepRecord& line) {
  for (const record::Verdict& verdict : line.verdicts) {
    const auto [index, is_new] =
        verdicts_.try_emplace({verdict.kind, verdict.rank, verdict.node}, history_.verdicts.size());
    if (is_new) history_.verdicts.push_back({verdict, line.step});
    VerdictHistory& known = history_.verdicts[index->second];
    if (verdict.slowdown > known.worst.slowdown) known.worst = verdict;
    known.last_step = line.step;
    ++known.reports;
  }
  if (!line.timing) return;
  std::vector<StepTiming>& timings = history_.timings;
  if (history_.timing_reports++ % reports_per_timing_ != 0) {
    keep_worse(timings.back(), {line.step, *line.timing});
    return;
  }
  if (timings.size() == kMostTimings) {
    std::vector<StepTiming> halved;
    for (size_t i = 0; i < kMostTimings; i += 2) {
      keep_worse(halved.emplace_back(std::move(timings[i])), std::move(timings[i + 1]));
    }
    timings = std::move(halved);
    reports_per_timing_ *= 2;
  }
  timings.push_back({line.step, *line.timing});
}

History HistoryBuilder::finish() && {
  history_.slots.reserve(slots_.size());
  for (Slot& slot : slots_) {
    SlotHistory& kept = history_.slots.emplace_back(std::move(slot.history));
    if (const auto type = types_.find(kept.layer); type != types_.end()) kept.type = type->second;
    if (const auto call = calls_.find({kept.layer, kept.tensor}); call != calls_.end()) {
      kept.call = call->second;
    }
  }
  return std::move(history_);
}

}  // namespace dlinspect::diagnose
