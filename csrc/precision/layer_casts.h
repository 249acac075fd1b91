// A recipe and a config's exceptions meet here: what one layer's three GEMMs do.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "csrc/config/config.h"
#include "csrc/precision/recipe.h"

namespace dlinspect::precision {

using config::Gemm;

// What a layer multiplies. Only whoever holds the model can tell.
enum class LayerKind : uint8_t {
  kOther,
  kLinear,
  kTransposedLinear,  // it stores its weight as [in, out]
  kUnreachable,       // it has GEMMs, in code of its own
};

// For y = x·Wᵀ. Each GEMM's tensors: its two operands, then its result.
inline constexpr std::array<std::array<TensorKind, 3>, 3> kGemmTensors = {{
    {TensorKind::kActivation, TensorKind::kWeight, TensorKind::kOutput},
    {TensorKind::kGradient, TensorKind::kWeight, TensorKind::kDgrad},
    {TensorKind::kGradient, TensorKind::kActivation, TensorKind::kWgrad},
}};

// Blocks run along the dimension that a GEMM sums over.
bool is_columnwise(TensorKind tensor, Gemm gemm);

struct GemmCasts {
  std::array<CastSpec, 3> casts{};   // of kGemmTensors, as they are stored
  bool high_precision = false;       // cast operands are decoded, even where there are FP8 GEMMs
  std::array<bool, 3> is_recipes{};  // and not a feature's

  // The same, if the GEMM is switched to high precision.
  [[nodiscard]] GemmCasts disabled() const;
  // Whether a device with FP8 GEMMs can take the operands as they are.
  [[nodiscard]] bool suits_fp8_gemm() const;
  [[nodiscard]] std::string describe(Gemm gemm, bool has_fp8_gemm) const;
};

class LayerCasts {
 public:
  // `sections` are those that select the layer. Throws ConfigError if two modify one tensor.
  LayerCasts(const Recipe& recipe, LayerKind kind, const std::string& layer,
             std::span<const config::Section* const> sections);

  [[nodiscard]] const std::array<GemmCasts, 3>& gemms() const { return gemms_; }
  [[nodiscard]] bool casts_anything() const;
  [[nodiscard]] bool uses_delayed_scale(TensorKind operand) const;

  // What training does to a tensor in the GEMM that takes it by rows, or by columns.
  [[nodiscard]] CastSpec active(TensorKind tensor, bool columnwise) const;

  // The cast that a statistic describes. None if it has no prefix and there is no active cast.
  [[nodiscard]] CastSpec measured_by(const config::QuantStat& stat, TensorKind operand) const;

 private:
  [[nodiscard]] CastSpec as_stored(CastSpec spec, TensorKind tensor) const;

  Recipe recipe_;
  LayerKind kind_;
  std::array<GemmCasts, 3> gemms_{};
};

}  // namespace dlinspect::precision
