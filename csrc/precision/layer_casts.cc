#include "csrc/precision/layer_casts.h"

#include <fmt/format.h>

#include <algorithm>

#include "csrc/errors.h"
#include "csrc/precision/cast_names.h"

namespace dlinspect::precision {
namespace {

using config::CastRule;
using config::FakeFormat;

const CastRule* rule_for(Gemm gemm, TensorKind tensor, const std::string& layer,
                         std::span<const config::Section* const> sections) {
  const CastRule* found = nullptr;
  for (const config::Section* section : sections) {
    for (const CastRule& rule : section->casts) {
      if (rule.gemm != gemm || rule.tensor != tensor) continue;
      if (found != nullptr) {
        throw ConfigError(
            fmt::format("{}: in {}, the {} of {} is already modified by {}; narrow one selector",
                        rule.where, quote(layer), name_of(tensor), name_of(gemm), found->where));
      }
      found = &rule;
    }
  }
  return found;
}

// What FakeQuant or PerTensorScaling does to a tensor.
CastSpec cast_of_rule(const CastRule& rule, const Recipe& recipe) {
  CastSpec spec{Scaling::kCurrent};
  spec.margin = static_cast<int8_t>(rule.margin);
  if (!rule.fake_format) {
    const bool has_fp8_type = recipe.scaling != Scaling::kNone && recipe.scaling != Scaling::kNvfp4;
    spec.format = (has_fp8_type ? recipe : Recipe(Scaling::kCurrent)).format_of(rule.tensor);
    return spec;
  }
  const FakeFormat format = *rule.fake_format;
  const bool is_e5m2 = format == FakeFormat::kFp8E5M2 || format == FakeFormat::kMxfp8E5M2;
  spec.format = is_e5m2 ? CastFormat::kE5M2 : CastFormat::kE4M3;
  if (format >= FakeFormat::kMxfp8E4M3) {
    spec.scaling = Scaling::kMx;
    spec.rule = ScaleRule::kCeil;
    spec.columnwise = is_columnwise(rule.tensor, rule.gemm);
  }
  return spec;
}

}  // namespace

bool is_columnwise(TensorKind tensor, Gemm gemm) {
  if (!config::is_gemm_input(tensor)) return false;
  return gemm == Gemm::kWgrad || (gemm == Gemm::kDgrad && tensor == TensorKind::kWeight);
}

GemmCasts GemmCasts::disabled() const {
  GemmCasts result{.high_precision = true};
  for (int i = 0; i < 3; ++i) {
    if (!is_recipes[i]) result.casts[i] = casts[i];
  }
  return result;
}

bool GemmCasts::suits_fp8_gemm() const {
  const auto is_plain_fp8 = [](const CastSpec& spec) { return spec && spec.is_per_tensor(); };
  // No GPU multiplies E5M2 by E5M2.
  return !high_precision && is_plain_fp8(casts[0]) && is_plain_fp8(casts[1]) &&
         (casts[0].format != CastFormat::kE5M2 || casts[1].format != CastFormat::kE5M2);
}

std::string GemmCasts::describe(Gemm gemm, bool has_fp8_gemm) const {
  std::string text = fmt::format("{}: {}", name_of(gemm),
                                 has_fp8_gemm && suits_fp8_gemm() ? "FP8 GEMM (torch._scaled_mm)"
                                 : casts[0] || casts[1]           ? "decoded operands"
                                                                  : "high precision");
  for (int i = 0; i < 3; ++i) {
    const TensorKind tensor = kGemmTensors.at(static_cast<int>(gemm))[i];
    if (casts[i]) text += fmt::format("; {} in {}", name_of(tensor), precision::describe(casts[i]));
  }
  return text;
}

LayerCasts::LayerCasts(const Recipe& recipe, LayerKind kind, const std::string& layer,
                       std::span<const config::Section* const> sections)
    : recipe_(recipe), kind_(kind) {
  if (kind == LayerKind::kOther) return;
  for (const Gemm gemm : {Gemm::kFprop, Gemm::kDgrad, Gemm::kWgrad}) {
    GemmCasts& planned = gemms_[static_cast<int>(gemm)];
    planned.high_precision = std::ranges::any_of(sections, [&](const config::Section* section) {
      return std::ranges::count(section->high_precision_gemms, gemm) > 0;
    });
    for (int i = 0; i < 3; ++i) {
      const TensorKind tensor = kGemmTensors[static_cast<int>(gemm)][i];
      if (const CastRule* rule = rule_for(gemm, tensor, layer, sections)) {
        planned.casts[i] = as_stored(cast_of_rule(*rule, recipe), tensor);
      } else if (config::is_gemm_input(tensor) && !planned.high_precision) {
        planned.casts[i] = as_stored(recipe.cast_of(tensor, is_columnwise(tensor, gemm)), tensor);
        planned.is_recipes[i] = true;
      }
    }
  }
}

bool LayerCasts::casts_anything() const {
  return std::ranges::any_of(gemms_, [](const GemmCasts& gemm) {
    return gemm.casts[0] || gemm.casts[1] || gemm.casts[2];
  });
}

bool LayerCasts::uses_delayed_scale(TensorKind operand) const {
  return active(operand, false).scaling == Scaling::kDelayed ||
         active(operand, true).scaling == Scaling::kDelayed;
}

CastSpec LayerCasts::active(TensorKind tensor, bool columnwise) const {
  for (int gemm = 0; gemm < 3 && kind_ != LayerKind::kUnreachable; ++gemm) {
    for (int i = 0; i < 3; ++i) {
      if (kGemmTensors[gemm][i] != tensor) continue;
      if (is_columnwise(tensor, static_cast<Gemm>(gemm)) == columnwise)
        return gemms_[gemm].casts[i];
    }
  }
  return {};
}

CastSpec LayerCasts::measured_by(const config::QuantStat& stat, TensorKind operand) const {
  if (stat.recipe)
    return as_stored(recipe_.what_if(*stat.recipe, operand, stat.columnwise), operand);
  if (const CastSpec cast = active(operand, stat.columnwise)) return cast;
  // One scale for the tensor is the same cast in either GEMM.
  const CastSpec other = active(operand, !stat.columnwise);
  if (other && other.is_per_tensor()) return other;
  return as_stored(recipe_.cast_of(operand, stat.columnwise), operand);
}

CastSpec LayerCasts::as_stored(CastSpec spec, TensorKind tensor) const {
  const bool is_transposed =
      kind_ == LayerKind::kTransposedLinear && config::is_of_parameter(tensor);
  if (is_transposed && !spec.is_per_tensor() && !spec.tiles) spec.columnwise = !spec.columnwise;
  return spec;
}

}  // namespace dlinspect::precision
