#include "csrc/precision/recipe.h"

#include <fmt/format.h>

#include <cmath>

#include "csrc/config/config.h"
#include "csrc/config/fields.h"
#include "csrc/precision/cast_names.h"

namespace dlinspect::precision {
namespace {

using config::Node;

constexpr int64_t kLongestHistory = 1 << 20;

Words options_of(Scaling scaling) {
  switch (scaling) {
    case Scaling::kDelayed:
      return {"name",       "fp8_format", "margin", "amax_history_len", "amax_compute_algo",
              "reduce_amax"};
    case Scaling::kNvfp4: return {"name", "tiles", "hadamard", "stochastic_rounding", "seed"};
    case Scaling::kBlock: return {"name", "fp8_format", "margin", "scale_rule", "tiles"};
    default: return {"name", "fp8_format", "margin", "scale_rule"};
  }
}

void set_option(const Node& option, Recipe& recipe) {
  const std::string& key = option.key;
  if (key == "fp8_format") {
    const Words formats = {"hybrid", "e4m3", "e5m2"};
    const std::string& format = formats[as_choice(option, formats)];
    recipe.forward_format = format == "e5m2" ? CastFormat::kE5M2 : CastFormat::kE4M3;
    recipe.gradient_format = format == "e4m3" ? CastFormat::kE4M3 : CastFormat::kE5M2;
  } else if (key == "margin") {
    recipe.margin = static_cast<int>(option.as_integer(-config::kMaxMargin, config::kMaxMargin));
  } else if (key == "scale_rule") {
    recipe.rule = parse_field(
        option, [&](std::string_view rule) { return parse_scale_rule(rule, recipe.scaling); });
  } else if (key == "amax_history_len") {
    recipe.amax_history_len = option.as_integer(1, kLongestHistory);
  } else if (key == "amax_compute_algo") {
    recipe.uses_latest_amax = as_choice(option, {"max", "most_recent"}) == 1;
  } else if (key == "reduce_amax") {
    recipe.reduce_amax = option.as_bool();
  } else if (key == "tiles") {
    recipe.tiles = option.as_bool();
  } else if (key == "hadamard") {
    recipe.hadamard = option.as_bool();
  } else if (key == "stochastic_rounding") {
    recipe.stochastic = option.as_bool();
  } else if (key == "seed") {
    recipe.seed = option.as_integer(0);
  }
}

}  // namespace

Recipe::Recipe(Scaling kind) : scaling(kind), rule(parse_scale_rule(std::nullopt, kind)) {
  if (kind == Scaling::kDelayed || kind == Scaling::kCurrent) gradient_format = CastFormat::kE5M2;
  if (kind == Scaling::kNvfp4) forward_format = gradient_format = CastFormat::kE2M1;
  tiles = kind == Scaling::kBlock || kind == Scaling::kNvfp4;
  hadamard = stochastic = kind == Scaling::kNvfp4;
}

CastSpec Recipe::cast_of(TensorKind operand, bool columnwise) const {
  if (scaling == Scaling::kNone) return {};
  CastSpec spec{scaling, format_of(operand), rule};
  // Delayed scaling has its margin in the stored scale.
  if (scaling != Scaling::kDelayed) spec.margin = static_cast<int8_t>(margin);
  if (spec.is_per_tensor()) return spec;
  spec.tiles = tiles && operand == TensorKind::kWeight;
  spec.columnwise = columnwise && !spec.tiles;
  spec.hadamard = hadamard && columnwise && operand != TensorKind::kWeight;
  spec.stochastic = stochastic && operand == TensorKind::kGradient;
  return spec;
}

CastSpec Recipe::what_if(Scaling other, TensorKind operand, bool columnwise) const {
  if (other == scaling) return cast_of(operand, columnwise);
  Recipe simulated(other);
  simulated.stochastic = false;
  if (other != Scaling::kNvfp4) {
    const bool lends_format = scaling != Scaling::kMx && scaling != Scaling::kNvfp4;
    simulated.forward_format = simulated.gradient_format =
        lends_format ? format_of(operand) : CastFormat::kE4M3;
  }
  return simulated.cast_of(operand, columnwise);
}

float Recipe::delayed_ceiling(TensorKind operand) const {
  const float largest = grid_of(what_if(Scaling::kDelayed, operand, false).format).max;
  return std::ldexp(largest, scaling == Scaling::kDelayed ? -margin : 0);
}

std::string Recipe::describe() const {
  if (scaling == Scaling::kNone) return "no recipe";
  std::string text = fmt::format("recipe {} (weight {}; gradient {}", name_of(scaling),
                                 precision::describe(cast_of(TensorKind::kWeight, false)),
                                 precision::describe(cast_of(TensorKind::kGradient, true)));
  if (scaling == Scaling::kDelayed) {
    text += fmt::format("; margin={}, amax_history_len={}, amax_compute_algo={}, reduce_amax={}",
                        margin, amax_history_len, uses_latest_amax ? "most_recent" : "max",
                        reduce_amax);
  }
  return text + ")";
}

Recipe parse_recipe(const Node& node) {
  if (node.is_null()) return Recipe();
  const Node* name = node.is_map() ? node.find("name") : &node;
  if (name == nullptr) node.fail(R"("name" is missing; add, for example, "name": "mxfp8")");
  Recipe recipe(parse_field(*name, parse_scaling));
  if (!node.is_map()) return recipe;
  node.require_map_of(options_of(recipe.scaling));
  for (const Node& option : node.children) set_option(option, recipe);
  return recipe;
}

}  // namespace dlinspect::precision
