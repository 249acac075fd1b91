// `dead`: layers whose output is zero, and layers that get no gradient.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "csrc/diagnose/rules/levels.h"
#include "csrc/diagnose/rules/symptom.h"

namespace dlinspect::diagnose {
namespace {

constexpr double kDeadPercent = 99;
// ReLUs grow sparse as they train, but not at once.
constexpr double kSuddenlyDeadPercent = 90;
constexpr double kLivelyPercent = 70;
constexpr uint32_t kLeastSilentValues = 3;
constexpr int64_t kLongSilence = 10;  // steps
constexpr ptrdiff_t kLinksOfARevival = 8;

struct Silence {
  const Link* link;
  int64_t earliest_step;
  int64_t step;
  bool is_from_start = false;
  bool is_certain = true;
  double zeros_percent = 100;
};

// Layers that start at zero are silent for a step or two.
std::optional<Silence> silence_of(const Link& link, const std::optional<Stretch>& tail) {
  if (!tail) return std::nullopt;
  const Point& all = tail->all;
  const bool is_long =
      all.finite >= kLeastSilentValues || all.last_step - all.first_step >= kLongSilence;
  if (!is_long && !tail->is_from_start) return std::nullopt;
  return Silence{&link, tail->earliest_step, tail->all.first_step, tail->is_from_start, is_long};
}

std::optional<Silence> all_zero(const Link& link) {
  const Series* zeros = link.slot->stat("zeros%");
  if (link.magnitude().empty() && zeros != nullptr) {
    return silence_of(link, tail_where(*zeros, [](const Point& p) { return p.low == 100; }));
  }
  return silence_of(link, tail_where(link.magnitude(), [](const Point& p) { return p.high == 0; }));
}

std::optional<Silence> mostly_zero(const Link& link) {
  const Series* zeros = link.slot->stat("zeros%");
  if (zeros == nullptr) return all_zero(link);
  auto tail = tail_where(*zeros, [](const Point& p) { return p.mean >= kSuddenlyDeadPercent; });
  if (tail && level_before(*zeros, tail->all.first_step).value_or(100) > kLivelyPercent) {
    tail = tail_where(*zeros, [](const Point& p) { return p.mean >= kDeadPercent; });
  }
  std::optional<Silence> silence = silence_of(link, tail);
  if (silence && tail) silence->zeros_percent = tail->all.mean;
  // Recalled steps have sizes but no zeros%.
  const std::optional<Silence> complete = all_zero(link);
  return complete && (!silence || complete->step < silence->step) ? complete : silence;
}

bool begin_together(const Silence& a, const Silence& b) {
  return a.earliest_step <= b.step + 2 && b.earliest_step <= a.step + 2;
}

// The first of each group is its source. With `reach`, a group ends where that many links are well.
std::vector<std::vector<Silence>> grouped(const std::vector<Silence>& silences, ptrdiff_t reach) {
  std::vector<std::vector<Silence>> groups;
  for (const Silence& silence : silences) {
    const auto group = std::ranges::find_if(groups, [&](const std::vector<Silence>& known) {
      const bool follows = silence.link - known.back().link <= reach;
      return follows && begin_together(known.front(), silence);
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(silence);
  }
  return groups;
}

Symptom dead_symptom(const std::vector<Silence>& group, std::string_view others_are) {
  const Silence& first = group.front();
  Symptom symptom =
      symptom_at(first.link, "dead", first.is_certain ? Severity::kWarning : Severity::kNote,
                 first.earliest_step, first.step);
  symptom.is_from_start = first.is_from_start;
  std::vector<const Link*> others;
  for (const Silence& silence : group) {
    // A layer that merely has nobody to pass a gradient to is not dead.
    if (silence.link->layer != first.link->layer && !silence.link->is("dgrad"))
      others.push_back(silence.link);
  }
  if (!others.empty()) {
    symptom.finding.evidence.push_back(fmt::format("{}: {}", others_are, list_layers(others)));
  }
  return symptom;
}

void add_dead_outputs(const Flow& flow, std::vector<Symptom>& symptoms) {
  std::vector<Silence> silences;
  for (const Link& link : flow.links(Role::kForward)) {
    if (const auto silence = mostly_zero(link)) silences.push_back(*silence);
  }
  for (std::vector<Silence>& group : grouped(silences, kLinksOfARevival)) {
    // A model may list a layer before the one that feeds it.
    if (!group[0].link->slot->call && group[0].link->is("activation")) {
      const auto maker = std::ranges::find_if(group, [&](const Silence& one) {
        const Link* input = flow.find(one.link->layer, "activation");
        return input != nullptr && !mostly_zero(*input);
      });
      if (maker != group.end()) std::iter_swap(group.begin(), maker);
    }
    const Silence& first = group.front();
    // An input that is sparse, as a one-hot code is, does no harm if its layer's output lives.
    const bool is_input = first.link->is("activation") && group.size() == 1;
    if (is_input && first.zeros_percent < 100 && first.is_from_start) continue;
    Symptom& symptom = symptoms.emplace_back(dead_symptom(group, "zero after it"));
    symptom.finding.message =
        fmt::format("{} is {} from here on", first.link->name(),
                    first.zeros_percent < 100 ? fmt::format("{:.4g}% zeros", first.zeros_percent)
                                              : "all zeros");
    const Link* input = flow.find(first.link->layer, "activation");
    const Series* means =
        input == nullptr || input == first.link ? nullptr : input->slot->stat("mean");
    if (const double mean = means != nullptr ? final_level(*means).value_or(0) : 0; mean < 0) {
      symptom.finding.evidence.push_back("the mean of its input is " + format_level(mean));
    }
    symptom.finding.next_step =
        "If this is a ReLU, its input stays below zero: check the bias and the learning rate of "
        "the layer before it. Otherwise look for a zero weight, scale or mask.";
  }
}

// Steps at which a slot, or any slot of some kind, has rows.
struct Attendance {
  int64_t first_step = INT64_MAX;
  int64_t last_step = INT64_MIN;
  const Series* series = nullptr;  // the one that goes on longest

  void add(const Link& link) {
    if (link.slot->stats.empty()) return;
    const Series& own = link.magnitude().empty() ? link.slot->stats[0].series : link.magnitude();
    const Point all = own.whole();
    first_step = std::min(first_step, all.first_step);
    if (all.last_step <= last_step) return;
    last_step = all.last_step;
    series = &own;
  }
};

// A gradient that is not computed leaves no row.
std::optional<Silence> gone_missing(const Link& link, const Attendance& peers, const Flow& flow) {
  Attendance own;
  own.add(link);
  if (own.series == nullptr || own.last_step >= peers.last_step) return std::nullopt;
  // A layer that is no longer called, like an idle expert, leaves no other rows either.
  const Link* witness = flow.find(link.slot->layer, link.is("wgrad") ? "weight" : "output");
  Attendance layer;
  if (witness != nullptr) layer.add(*witness);
  if (witness != nullptr && layer.last_step <= own.last_step) return std::nullopt;

  const auto later =
      tail_where(*peers.series, [&](auto& p) { return p.last_step > own.last_step; });
  const auto spacing =
      (own.last_step - own.first_step) / std::max<int64_t>(own.series->count() - 1, 1);
  const bool is_overdue = own.series->count() > 1 && peers.last_step - own.last_step > 3 * spacing;
  if (!later || later->all.finite < 2 || !is_overdue) return std::nullopt;
  return Silence{&link, own.last_step + 1, std::max(later->all.first_step, own.last_step + 1)};
}

// The layer that still gets a gradient, and is the last to do so on the way back to `cut_off`.
const Link* last_reached(const std::vector<Silence>& group, const Link& cut_off) {
  const Link* reached = nullptr;
  for (const Silence& one : group) {
    const auto is_more_of_it = [&](const Silence& other) {
      return other.link != one.link && other.link->layer == one.link->layer;
    };
    if (one.link < &cut_off && one.link->is("dgrad") &&
        std::ranges::none_of(group, is_more_of_it)) {
      reached = std::max(reached, one.link, std::less());
    }
  }
  return reached;
}

void add_lost_gradients(const Flow& flow, std::vector<Symptom>& symptoms) {
  std::map<std::string_view, Attendance> by_tensor;
  for (const Link& link : flow.links()) {
    if (link.is_gradient()) by_tensor[link.slot->tensor].add(link);
  }
  std::vector<Silence> silences;
  for (const Link& link : flow.links()) {
    // Some biases have no gradient by their mathematics.
    if (!link.is_gradient() || link.is_bias()) continue;
    std::optional<Silence> silence = all_zero(link);
    if (!silence) silence = gone_missing(link, by_tensor[link.slot->tensor], flow);
    if (silence) silences.push_back(*silence);
  }
  for (std::vector<Silence>& group : grouped(silences, PTRDIFF_MAX)) {
    // A detach() also takes the gradients of the layers without weights that follow it.
    const auto has_weight = [&](const Silence& one) {
      return !one.link->is("dgrad") && (flow.find(one.link->layer, "wgrad") != nullptr ||
                                        flow.find(one.link->layer, "weight") != nullptr);
    };
    auto last_trained = std::ranges::find_if(group, has_weight);
    if (last_trained == group.end()) {
      last_trained = std::ranges::find_if(group, [](auto& one) { return !one.link->is("dgrad"); });
    }
    if (last_trained != group.end() && !all_zero(*group.front().link)) {
      std::iter_swap(group.begin(), last_trained);
    }
    const Link& link = *group.front().link;
    Symptom& symptom = symptoms.emplace_back(dead_symptom(group, "nor do these get any"));
    const bool is_zero = all_zero(link).has_value();
    symptom.finding.message = is_zero ? link.name() + " is all zeros from here on"
                              : link.is("dgrad")
                                  ? quote(link.layer) + " passes no gradient on from here on"
                                  : quote(link.layer) + " gets no gradient from here on";
    symptom.is_own_cause = !is_zero;
    if (const Link* reached = is_zero ? nullptr : last_reached(group, link)) {
      symptom.finding.message += "; the graph is cut between it and " + quote(reached->layer);
    }
    symptom.finding.next_step =
        is_zero ? "Look after this layer for a zero scale or mask, or an op without a slope, such "
                  "as round or a saturated clamp."
                : "Look after this layer for detach(), no_grad() or an output that is not used.";
    if (!is_zero && link.is("wgrad") && flow.find(link.layer, "gradient") != nullptr) {
      symptom.finding.severity = Severity::kNote;
      symptom.finding.next_step = "Its output still gets one, so it was frozen. Is that meant?";
    }
  }
}

// Frozen layers look the same, but lie at the model's front or beside others that are plainly
// frozen.
void add_never_trained(const Flow& flow, std::vector<Symptom>& symptoms) {
  const auto has = [&](const Link& link, std::string_view tensor) {
    return flow.find(link.slot->layer, tensor) != nullptr;
  };
  const auto gets_gradient = [&](const Link& link) {
    return has(link, "gradient") || has(link, "dgrad") || has(link, "wgrad");
  };
  const auto place_of = [&](const Link& weight) {
    const Link* output = flow.find(weight.layer, "output");
    return output != nullptr ? output : &weight;
  };
  std::vector<Silence> idle;
  const Link* first_trained = nullptr;
  int64_t trained = 0;
  bool some_are_frozen = false;
  for (const Link& weight : flow.links(Role::kWeight)) {
    if (weight.layer != weight.slot->layer) continue;
    if (!gets_gradient(weight)) {
      const int64_t step = flow.history().first_step;
      idle.push_back({place_of(weight), step, step, true});
      continue;
    }
    ++trained;
    some_are_frozen |= !has(weight, "wgrad") && !flow.links(Role::kWeightGradient).empty();
    if (first_trained == nullptr || place_of(weight) < first_trained)
      first_trained = place_of(weight);
  }
  if (idle.empty() || trained == 0) return;
  std::ranges::sort(idle, std::greater(), &Silence::link);
  const Link& last = *idle.front().link;
  const bool was_called = last.role == Role::kForward || flow.links(Role::kForward).empty();
  idle.front().is_certain =
      was_called && &last > first_trained && !some_are_frozen && std::ssize(idle) <= trained;
  Symptom& symptom = symptoms.emplace_back(dead_symptom(idle, "nor do these get any"));
  symptom.finding.tensor = flow.links(Role::kBackward).empty() ? "wgrad" : "gradient";
  symptom.finding.message = quote(last.layer) + (was_called ? "" : " is never called, and") +
                            " gets no gradient in any step";
  symptom.finding.next_step =
      "If it is not meant to be frozen, look after it for detach(), no_grad() or an output that is "
      "not used.";
}

}  // namespace

std::vector<Symptom> find_dead(const Flow& flow) {
  std::vector<Symptom> symptoms;
  add_dead_outputs(flow, symptoms);
  add_lost_gradients(flow, symptoms);
  add_never_trained(flow, symptoms);
  return symptoms;
}

}  // namespace dlinspect::diagnose
