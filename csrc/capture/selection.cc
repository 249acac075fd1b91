#include "csrc/capture/selection.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "csrc/errors.h"
#include "csrc/naming/walker.h"

namespace dlinspect::capture {
namespace {

using config::LayerSelector;
using naming::Layer;

// Something that a row can name: a layer, or one of its parameters other than `weight`.
struct Candidate {
  size_t layer;
  std::string parameter;
  bool is_layer;
  Words names;  // the one to report, then the others that select it
  std::array<std::vector<size_t>, config::kTensorNames.size()> rules_by_tensor;

  [[nodiscard]] bool has(TensorKind tensor) const {
    return config::is_of_parameter(tensor) ? !parameter.empty() : is_layer;
  }
};

std::vector<Candidate> candidates_of(const std::vector<Layer>& layers) {
  std::vector<Candidate> candidates;
  for (size_t index = 0; index < layers.size(); ++index) {
    const Layer& layer = layers[index];
    Words names = {layer.name};
    names.insert(names.end(), layer.aliases.begin(), layer.aliases.end());
    const bool has_weight = std::ranges::count(layer.parameters, "weight") > 0;
    if (layer.named || has_weight) {
      candidates.push_back({index, has_weight ? "weight" : "", layer.named, names, {}});
    }
    for (const std::string& parameter : layer.parameters) {
      if (parameter == "weight") continue;
      Candidate& candidate = candidates.emplace_back(Candidate{index, parameter, false, {}, {}});
      for (const std::string& name : names) candidate.names.push_back(name + "." + parameter);
      candidate.names.insert(candidate.names.end(), names.begin(), names.end());
    }
  }
  return candidates;
}

std::string miss_key(const LayerSelector& selector, std::string_view part) {
  return fmt::format("{}\n{}", selector.describe(SIZE_MAX), part);
}

class Selecting {
 public:
  explicit Selecting(const std::vector<Layer>& layers)
      : layers_(layers), candidates_(candidates_of(layers)) {}

  void apply(const config::Section& section, size_t first_rule) {
    const std::vector<Candidate*> selected = matches(section.layers);
    report_misses(section.layers, selected);
    for (size_t i = 0; i < section.stats.size(); ++i) {
      const std::optional<TensorKind> tensor = config::tensor_kind(section.stats[i].tensor);
      if (!tensor) continue;
      bool applies = selected.empty();
      for (Candidate* candidate : selected) {
        if (!candidate->has(*tensor)) continue;
        candidate->rules_by_tensor[static_cast<int>(*tensor)].push_back(first_rule + i);
        applies = true;
      }
      if (!applies) report_missing_tensor(section, *tensor, *selected.front());
    }
  }

  Selection finish() && {
    Words renamed;
    for (Candidate& candidate : candidates_) {
      const Layer& layer = layers_[candidate.layer];
      const size_t slots_before = selection_.slots.size();
      for (size_t tensor = 0; tensor < candidate.rules_by_tensor.size(); ++tensor) {
        const auto kind = static_cast<TensorKind>(tensor);
        std::vector<size_t>& rules = candidate.rules_by_tensor[tensor];
        if (rules.empty()) continue;
        selection_.slots.push_back({candidate.names.front(), kind, layer.type, std::move(rules)});
        selection_.sources.push_back(
            {candidate.layer, config::is_of_parameter(kind) ? candidate.parameter : ""});
      }
      if (layer.renamed && candidate.is_layer && selection_.slots.size() > slots_before) {
        renamed.push_back(quote(layer.name));
      }
    }
    if (!renamed.empty()) {
      selection_.warnings.push_back(fmt::format(
          "several layers have the same name, so the later ones are logged as {}; pass the model "
          "as {{root name: module}}, or set debug_name",
          list_some(renamed, 3)));
    }
    return std::move(selection_);
  }

 private:
  std::vector<Candidate*> matches(const LayerSelector& selector) {
    std::vector<Candidate*> selected;
    for (Candidate& candidate : candidates_) {
      const Layer& layer = layers_[candidate.layer];
      if (selector.leaves_only && !layer.leaf && layer.parameters.empty()) continue;
      const auto match = [&](const std::string& name) { return selector.matches(name); };
      if (std::ranges::any_of(candidate.names, match)) selected.push_back(&candidate);
    }
    return selected;
  }

  void report_misses(const LayerSelector& selector, const std::vector<Candidate*>& selected) {
    const bool exact = !selector.exact_names.empty();
    const Words& items = exact ? selector.exact_names : selector.types;
    const auto report = [&](const std::string& part, const std::string& what,
                            const std::string& fragment) {
      selection_.misses[miss_key(selector, part)] =
          fmt::format("{}: the model has no {}; the nearest names are {}", selector.where, what,
                      nearest_names(fragment, naming::names_of(layers_)));
    };
    if (selected.empty()) {
      const std::string fragment = items.empty() ? ".0." : items.front();
      report("", selector.takes_any_name() ? "layers" : selector.describe(),
             selector.pattern ? selector.pattern->source() : fragment);
      return;
    }
    for (const std::string& item : items) {
      const auto takes = [&](const std::string& name) {
        return exact ? name == item : name.find(item) != std::string::npos;
      };
      const auto is_taken = [&](const Candidate* c) {
        return std::ranges::any_of(c->names, takes);
      };
      if (std::ranges::none_of(selected, is_taken)) {
        report(quote(item), fmt::format("layer {} {}", exact ? "named" : "containing", quote(item)),
               item);
      }
    }
  }

  void report_missing_tensor(const config::Section& section, TensorKind tensor,
                             const Candidate& example) {
    Words owners;
    for (const Candidate& candidate : candidates_) {
      if (candidate.has(tensor)) owners.push_back(candidate.names.front());
    }
    selection_.misses[miss_key(section.layers, name_of(tensor))] =
        fmt::format("{}: no selected layer has its own {}{}{}", section.layers.where,
                    name_of(tensor), owners.empty() ? "" : "; the nearest names that do are ",
                    nearest_names(example.names.front(), owners));
  }

  const std::vector<Layer>& layers_;
  std::vector<Candidate> candidates_;
  Selection selection_;
};

}  // namespace

std::vector<Rule> rules_of(const config::Config& config) {
  std::vector<Rule> rules;
  for (const config::Section& section : config.sections) {
    for (const config::StatsRule& stats : section.stats) rules.push_back({&section, &stats});
  }
  return rules;
}

std::optional<std::string> unsupported_feature(const config::Config& config) {
  for (const config::Section& section : config.sections) {
    if (section.low_precision_features.empty()) continue;
    const config::FeatureUse& feature = section.low_precision_features.front();
    return fmt::format(
        "{}: attach cannot run {}: this version has no FP8 or FP4 features; remove it, or set its "
        "enabled to false",
        feature.where, feature.name);
  }
  return std::nullopt;
}

Selection select_slots(const config::Config& config, const std::vector<Layer>& layers) {
  if (const auto problem = unsupported_feature(config)) throw ConfigError(*problem);
  Selecting selecting(layers);
  size_t first_rule = 0;
  for (const config::Section& section : config.sections) {
    selecting.apply(section, first_rule);
    first_rule += section.stats.size();
  }
  return std::move(selecting).finish();
}

}  // namespace dlinspect::capture
