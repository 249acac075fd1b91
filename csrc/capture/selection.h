// Config and model meet here: which (layer, tensor) slots to watch.
#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "csrc/config/config.h"
#include "csrc/naming/layer.h"

namespace dlinspect::capture {

using config::TensorKind;

struct SlotRequest {
  std::string layer;  // `<layer>.<parameter>` for a parameter other than `weight`
  TensorKind tensor;
  std::string type;
  std::vector<size_t> rules;  // indices into `rules_of(config)`
};

// Where a slot's tensor comes from.
struct Source {
  size_t layer;           // an index into the model's layers
  std::string parameter;  // for weight and wgrad
};

struct Selection {
  std::vector<SlotRequest> slots;  // in model order
  std::vector<Source> sources;     // one for each slot
  Words warnings;
  // Warnings of what matched nothing, kept apart because another rank may hold those layers. The
  // key is the selector, a newline, and the part of it that missed (nothing if all of it did).
  std::map<std::string, std::string> misses;
};

struct Rule {
  const config::Section* section;
  const config::StatsRule* stats;
};

std::vector<Rule> rules_of(const config::Config& config);

// Why `attach` cannot run this config, if it cannot.
std::optional<std::string> unsupported_feature(const config::Config& config);

// Throws ConfigError for an unsupported feature.
Selection select_slots(const config::Config& config, const std::vector<naming::Layer>& layers);

}  // namespace dlinspect::capture
