#include "csrc/precision/cast_names.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "csrc/errors.h"
#include "csrc/text/words.h"

namespace dlinspect::precision {
namespace {

// In the order of their enums.
constexpr std::array<std::string_view, 5> kScalings = {"fp8_delayed_scaling", "fp8_current_scaling",
                                                       "fp8_block_scaling", "mxfp8", "nvfp4"};
constexpr std::array<std::string_view, 3> kFormats = {"e4m3", "e5m2", "e2m1"};
constexpr std::array<std::string_view, 4> kRules = {"exact", "pow2", "ceil", "floor"};

ScaleRule default_rule(Scaling scaling) {
  if (scaling == Scaling::kMx) return ScaleRule::kCeil;
  return scaling == Scaling::kBlock ? ScaleRule::kPowerOfTwo : ScaleRule::kExact;
}

}  // namespace

std::string_view name_of(Scaling scaling) { return kScalings.at(static_cast<int>(scaling) - 1); }

std::string_view name_of(CastFormat format) { return kFormats.at(static_cast<int>(format)); }

Scaling parse_scaling(std::string_view recipe) {
  const std::string with_prefix = "fp8_" + lowercase(recipe);
  if (std::ranges::count(kScalings, with_prefix) > 0) recipe = with_prefix;
  return static_cast<Scaling>(1 + parse_choice(recipe, kScalings, "recipe"));
}

CastFormat parse_format(std::string_view format) {
  return static_cast<CastFormat>(parse_choice(format, kFormats, "format"));
}

ScaleRule parse_scale_rule(std::optional<std::string_view> rule, Scaling scaling) {
  if (!rule) return default_rule(scaling);
  if (scaling == Scaling::kDelayed || scaling == Scaling::kNvfp4) {
    throw InputError(fmt::format("{} has no choice of scale_rule; leave it out", name_of(scaling)));
  }
  const int first =
      static_cast<int>(scaling == Scaling::kMx ? ScaleRule::kCeil : ScaleRule::kExact);
  // torchao's name
  if (scaling == Scaling::kMx && lowercase(*rule) == "rceil") return ScaleRule::kCeil;
  const std::string noun = fmt::format("{} scale_rule", name_of(scaling));
  return static_cast<ScaleRule>(first +
                                parse_choice(*rule, std::span(kRules).subspan(first, 2), noun));
}

StatKind parse_cast_stat(std::string_view name) {
  const std::string lower = lowercase(name);
  Words known;
  for (const SummaryStat& stat : kCastStats) {
    if (lower == stat.name || lower + '%' == stat.name) return stat.kind;
    known.emplace_back(stat.name);
  }
  throw InputError(fmt::format("unknown statistic {}; {}", quote(name), suggest(name, known)));
}

void check(const CastSpec& spec) {
  if (spec.scaling == Scaling::kNvfp4 && spec.format != CastFormat::kE2M1) {
    throw InputError(fmt::format("nvfp4 stores e2m1, not {}", name_of(spec.format)));
  }
  if (spec.is_per_tensor() && (spec.columnwise || spec.tiles || spec.hadamard)) {
    throw InputError(fmt::format("{} has one scale for the tensor and no blocks; leave out {}",
                                 name_of(spec.scaling),
                                 spec.columnwise ? "columnwise"
                                 : spec.tiles    ? "tiles"
                                                 : "hadamard"));
  }
}

std::string describe(const CastSpec& spec) {
  if (!spec) return "high precision";
  std::string text = fmt::format("{} {}", name_of(spec.scaling), name_of(spec.format));
  if (spec.rule != default_rule(spec.scaling)) {
    text += fmt::format(" {}", kRules.at(static_cast<int>(spec.rule)));
  }
  if (spec.margin != 0) text += fmt::format(" margin={}", spec.margin);
  if (!spec.is_per_tensor())
    text += spec.tiles ? " tiles" : spec.columnwise ? " columnwise" : " rowwise";
  if (spec.hadamard) text += " hadamard";
  if (spec.stochastic) text += " stochastic";
  return text;
}

}  // namespace dlinspect::precision
