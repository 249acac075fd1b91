// torch.ops.dlinspect: the quantising ops. docs/casts.md is their reference.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <string>
#include <tuple>
#include <vector>

#include "csrc/errors.h"
#include "csrc/precision/cast_names.h"
#include "torch_ops/ops/arguments.h"
#include "torch_ops/ops/backend.h"
#include "torch_ops/ops/casts.h"

namespace dlinspect::ops {
namespace {

using Text = std::string_view;
using Rule = std::optional<std::string_view>;
using Seed = std::optional<int64_t>;

Cast cast_of(Text recipe, Text format, bool columnwise, Rule rule, bool tiles, bool hadamard,
             Seed seed) {
  return with_value_errors([&] {
    const Scaling scaling = precision::parse_scaling(recipe);
    if (scaling == Scaling::kDelayed) {
      throw InputError("delayed scaling has state; call fp8_cast(x, scale, dtype) with your scale");
    }
    const CastSpec spec{scaling,
                        precision::parse_format(format),
                        precision::parse_scale_rule(rule, scaling),
                        0,
                        columnwise,
                        tiles,
                        hadamard,
                        seed.has_value()};
    precision::check(spec);
    return Cast{spec, std::nullopt, static_cast<uint64_t>(seed.value_or(0))};
  });
}

std::tuple<at::Tensor, at::Tensor> fp8_cast(const at::Tensor& x, const at::Tensor& scale,
                                            at::ScalarType dtype) {
  TORCH_CHECK_VALUE(dtype == at::kFloat8_e4m3fn || dtype == at::kFloat8_e5m2, "dtype is ", dtype,
                    "; pass torch.float8_e4m3fn or torch.float8_e5m2");
  TORCH_CHECK_VALUE(scale.sym_numel() == 1, "scale has shape ", scale.sym_sizes(),
                    "; pass one value, or call quantize for a scale per block");
  const CastFormat format = dtype == at::kFloat8_e5m2 ? CastFormat::kE5M2 : CastFormat::kE4M3;
  const at::Tensor amax = at::zeros({}, at::TensorOptions(at::kFloat).device(x.device()));
  return {quantize(x, {{Scaling::kDelayed, format}, scale}, amax).data, amax};
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> quantize_op(const at::Tensor& x, Text recipe,
                                                           Text format, bool columnwise, Rule rule,
                                                           bool tiles, bool hadamard, Seed seed) {
  const Quantized out =
      quantize(x, cast_of(recipe, format, columnwise, rule, tiles, hadamard, seed));
  return {out.data, out.scale_inv, out.tensor_scale_inv};
}

// It takes all five options, so that one set of them serves both ways.
at::Tensor dequantize_op(const at::Tensor& data, const at::Tensor& scale_inv,
                         const at::Tensor& tensor_scale_inv, c10::SymIntArrayRef shape,
                         at::ScalarType dtype, bool columnwise, Rule /*rule*/, bool tiles,
                         bool hadamard, Seed /*seed*/) {
  return dequantize({data, scale_inv, tensor_scale_inv}, shape, dtype,
                    {.columnwise = columnwise, .tiles = tiles, .hadamard = hadamard});
}

at::Tensor fake_quant(const at::Tensor& x, Text recipe, Text format, bool columnwise, Rule rule,
                      bool tiles, bool hadamard, Seed seed) {
  return round_trip(x, cast_of(recipe, format, columnwise, rule, tiles, hadamard, seed));
}

at::Tensor quant_stats(const at::Tensor& x, Text recipe, Text format,
                       const std::vector<std::string>& names, bool columnwise, Rule rule,
                       bool tiles, bool hadamard, Seed seed) {
  const Cast cast = cast_of(recipe, format, columnwise, rule, tiles, hadamard, seed);
  std::vector<StatRef> stats;
  stats.reserve(names.size());
  for (const std::string& name : names) {
    stats.push_back({with_value_errors([&] { return precision::parse_cast_stat(name); }), 0});
  }
  const at::TensorOptions beside_x(x.device());
  at::Tensor values = at::empty({std::ssize(stats)}, beside_x.dtype(at::kDouble));
  if (x.is_meta()) return values;
  const StateSpec spec{kNeedCast};
  const at::Tensor state = at::empty({spec.shape().words()}, beside_x.dtype(at::kLong));
  const Backend& backend = backend_for(x.device());
  backend.initialize(spec, state);
  measure(x, cast, state);
  backend.evaluate(state, stats, values);
  return values;
}

struct StraightThrough : torch::autograd::Function<StraightThrough> {
  static constexpr bool is_traceable = true;  // NOLINT(*-identifier-naming): PyTorch's name

  template <class... Options>
  static at::Tensor forward(torch::autograd::AutogradContext* /*context*/, const at::Tensor& x,
                            const Options&... options) {
    static const auto op = c10::Dispatcher::singleton()
                               .findSchemaOrThrow("dlinspect::fake_quant", "")
                               .typed<decltype(fake_quant)>();
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return op.call(x, options...);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* /*context*/,
                                                 torch::autograd::variable_list gradients) {
    gradients.resize(c10::guts::function_traits<decltype(fake_quant)>::number_of_parameters);
    return gradients;
  }
};

at::Tensor fake_quant_with_gradient(const at::Tensor& x, Text recipe, Text format, bool columnwise,
                                    Rule rule, bool tiles, bool hadamard, Seed seed) {
  return StraightThrough::apply(x, recipe, format, columnwise, rule, tiles, hadamard, seed);
}

void register_cast_kernels(torch::Library& m) {
  m.impl("fp8_cast", fp8_cast);
  m.impl("quantize", quantize_op);
  m.impl("dequantize", dequantize_op);
  m.impl("fake_quant", fake_quant);
  m.impl("quant_stats", quant_stats);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(dlinspect, m) {
  const std::vector<at::Tag> tags = {at::Tag::pt2_compliant_tag, at::Tag::flexible_layout};
  const auto define = [&](const std::string& head, const std::string& result) {
    const std::string options =
        ", *, bool columnwise=False, str? scale_rule=None, bool tiles=False, bool hadamard=False, "
        "int? seed=None) -> ";
    m.def((head + options + result).c_str(), tags);
  };
  m.def("fp8_cast(Tensor x, Tensor scale, ScalarType dtype) -> (Tensor q, Tensor amax)", tags);
  define("quantize(Tensor x, str recipe, str format",
         "(Tensor data, Tensor scale_inv, Tensor tensor_scale_inv)");
  define(
      "dequantize(Tensor data, Tensor scale_inv, Tensor tensor_scale_inv, SymInt[] shape, "
      "ScalarType dtype",
      "Tensor");
  define("fake_quant(Tensor x, str recipe, str format", "Tensor");
  define("quant_stats(Tensor x, str recipe, str format, str[] names", "Tensor");
}

TORCH_LIBRARY_IMPL(dlinspect, CPU, m) { register_cast_kernels(m); }
TORCH_LIBRARY_IMPL(dlinspect, CUDA, m) { register_cast_kernels(m); }
TORCH_LIBRARY_IMPL(dlinspect, Meta, m) { register_cast_kernels(m); }

TORCH_LIBRARY_IMPL(dlinspect, Autograd, m) {
  m.impl("fake_quant", fake_quant_with_gradient);
  for (const char* name : {"fp8_cast", "quantize", "dequantize", "quant_stats"}) {
    m.impl(name, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace dlinspect::ops
