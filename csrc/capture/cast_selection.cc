#include "csrc/capture/cast_selection.h"

#include <fmt/format.h>

#include <algorithm>

#include "csrc/errors.h"
#include "csrc/precision/cast_names.h"

namespace dlinspect::capture {

using precision::LayerKind;

void CastSelecting::begin(const Candidate& candidate, LayerKind kind) {
  candidate_ = &candidate;
  first_site_ = selection_.amax_sites.size();
  const precision::LayerCasts& casts =
      casts_.emplace(selection_.recipe, kind, candidate.name(), candidate.sections);
  LayerPlan plan{candidate.layer, candidate.name(), kind, casts.gemms(), {}};
  if (kind == LayerKind::kUnreachable) {
    if (casts.casts_anything()) unreachable_.push_back(quote(candidate.name()));
    plan.gemms = {};
  }
  for (const config::Section* section : candidate.sections) {
    for (const config::FeatureUse& feature : section->features) {
      if (feature.is_plugin && candidate.is_layer) plan.plugins.push_back(feature);
    }
  }
  const bool is_changed = casts.casts_anything() && kind != LayerKind::kUnreachable;
  casts_anything_ |= is_changed;
  if (is_changed || !plan.plugins.empty()) selection_.layers.push_back(std::move(plan));

  for (size_t index = 0; index < config::kLayerTensorNames.size(); ++index) {
    const auto tensor = static_cast<TensorKind>(index);
    if (casts.uses_delayed_scale(tensor)) need_scale(tensor, false);
    if (candidate.has_operand(tensor)) add_dumps(tensor);
  }
}

bool CastSelecting::is_cast(TensorKind tensor) const {
  return casts_ && (casts_->active(tensor, false) || casts_->active(tensor, true));
}

CastSpec CastSelecting::cast_of(const Rule& rule, TensorKind tensor) {
  const config::QuantStat& stat = *rule.of_cast;
  CastSpec cast = casts_.value().measured_by(stat, tensor);  // NOLINT(*-optional-access)
  if (!cast) {
    without_recipe_.push_back(quote(stat.name));
    cast.scaling = Scaling::kCurrent;
  }
  if (stat.columnwise && cast.is_per_tensor()) {
    throw ConfigError(fmt::format(
        "{}: {} uses {}, which has no orientation; drop _columnwise from {}, or give it a prefix "
        "such as mxfp8_",
        stat.where, quote(candidate_->name()), precision::name_of(cast.scaling), quote(stat.name)));
  }
  if (cast.scaling == Scaling::kDelayed) need_scale(tensor, true);
  return cast;
}

NamedTensor CastSelecting::named(TensorKind tensor) const {
  const std::string parameter = config::is_of_parameter(tensor) ? candidate_->parameter : "";
  return {{candidate_->layer, parameter}, candidate_->name(), tensor};
}

void CastSelecting::need_scale(TensorKind tensor, bool is_simulated) {
  std::vector<AmaxSite>& sites = selection_.amax_sites;
  const auto is_known = [&](const AmaxSite& site) { return site.of.tensor == tensor; };
  if (std::ranges::none_of(std::span(sites).subspan(first_site_), is_known)) {
    sites.push_back({named(tensor), is_simulated});
  }
}

void CastSelecting::add_dumps(TensorKind tensor) {
  DumpRequest dump{named(tensor), {}, {}};
  for (const config::Section* section : candidate_->sections) {
    for (const config::DumpRule& rule : section->dumps) {
      if (rule.tensor == tensor) dump.rules.push_back(rule);
    }
  }
  if (dump.rules.empty()) return;
  const precision::LayerCasts& casts = casts_.value();  // NOLINT(*-optional-access)
  // A result is there only after its cast, and that is what a dump would hold.
  if (config::is_gemm_input(tensor)) {
    dump.cast =
        casts.active(tensor, false) ? casts.active(tensor, false) : casts.active(tensor, true);
  }
  if (!dump.cast && std::ranges::none_of(dump.rules, &config::DumpRule::high_precision)) {
    if (std::ranges::any_of(dump.rules, &config::DumpRule::quantized)) {
      without_cast_.push_back(fmt::format("{} of {}", name_of(tensor), quote(candidate_->name())));
    }
    return;
  }
  selection_.dumps.push_back(std::move(dump));
}

void CastSelecting::finish() {
  Words& warnings = selection_.warnings;
  if (!unreachable_.empty()) {
    warnings.push_back(
        fmt::format("the GEMMs of {} stay as they are: only the stock forward of nn.Linear and of "
                    "Hugging Face's Conv1D can be reached, and by one inspector. To accept that, "
                    "select them with DisableFP8Layer",
                    list_some(unreachable_, 3)));
  } else if (selection_.recipe.scaling != Scaling::kNone && !casts_anything_) {
    selection_.misses["\nrecipe"] =
        "the recipe changes nothing: the model has no nn.Linear or Conv1D that is left enabled";
  }
  if (!without_recipe_.empty()) {
    warnings.push_back(fmt::format(
        "no recipe is active, so statistics such as {} describe fp8_current_scaling in E4M3; to "
        "choose, give them a prefix such as mxfp8_",
        without_recipe_.front()));
  }
  if (!without_cast_.empty()) {
    warnings.push_back(fmt::format(
        "DumpTensors saves nothing for the {}, which nothing casts; set high_precision_tensor, or "
        "pass a recipe",
        list_some(without_cast_, 3)));
  }
}

}  // namespace dlinspect::capture
