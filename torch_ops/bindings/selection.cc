// What a config and a recipe select in a model.
#include "csrc/capture/selection.h"

#include <pybind11/stl.h>

#include <algorithm>

#include "csrc/capture/agreement.h"
#include "csrc/precision/cast_names.h"
#include "torch_ops/bindings/bindings.h"

namespace dlinspect::bindings {
namespace {

using capture::AmaxSite;
using capture::DumpRequest;
using capture::LayerPlan;
using capture::NamedTensor;
using capture::Selection;
using precision::GemmCasts;
using precision::LayerKind;
using precision::Recipe;

std::vector<std::pair<NamedTensor, CastSpec>> slots_of(const Selection& selection) {
  std::vector<std::pair<NamedTensor, CastSpec>> slots;
  for (size_t i = 0; i < selection.slots.size(); ++i) {
    const capture::SlotRequest& slot = selection.slots[i];
    slots.emplace_back(NamedTensor{selection.sources[i], slot.layer, slot.tensor},
                       CastSpec::of_key(slot.cast));
  }
  return slots;
}

config::TensorKind kind_of(const std::string& tensor) {
  if (const auto kind = config::tensor_kind(tensor)) return *kind;
  throw py::value_error("unknown tensor " + quote(tensor));
}

// Whether the tensor itself is to be saved at `step`, and whether its cast is.
std::pair<bool, bool> parts_due(const DumpRequest& dump, int64_t step) {
  std::pair<bool, bool> parts;
  for (const config::DumpRule& rule : dump.rules) {
    if (!rule.schedule.is_due(step)) continue;
    parts.first |= rule.high_precision;
    parts.second |= rule.quantized && dump.cast;
  }
  return parts;
}

py::tuple tensors_of(config::Gemm gemm) {
  const auto& [first, second, result] = precision::kGemmTensors[static_cast<size_t>(gemm)];
  return py::make_tuple(name_of(first), name_of(second), name_of(result));
}

void bind_casts(py::module_& module) {
  using enum config::Gemm;
  module.attr("GEMMS") = py::tuple(py::cast(config::kGemmNames));
  module.attr("GEMM_TENSORS") =
      py::make_tuple(tensors_of(kFprop), tensors_of(kDgrad), tensors_of(kWgrad));

  py::class_<CastSpec>(module, "Cast")
      .def("__bool__", &CastSpec::operator bool)
      .def_property_readonly("key", &CastSpec::key)
      .def_property_readonly("recipe",
                             [](const CastSpec& cast) { return precision::name_of(cast.scaling); })
      .def_property_readonly("format",
                             [](const CastSpec& cast) { return precision::name_of(cast.format); })
      .def_property_readonly("is_delayed",
                             [](const CastSpec& cast) { return cast.scaling == Scaling::kDelayed; })
      .def_readonly("columnwise", &CastSpec::columnwise)
      .def_readonly("tiles", &CastSpec::tiles)
      .def_readonly("hadamard", &CastSpec::hadamard)
      .def_readonly("stochastic", &CastSpec::stochastic);

  py::class_<Recipe>(module, "Recipe")
      .def(py::init([](const py::object& recipe) {
        return precision::parse_recipe(node_of(recipe, "recipe"));
      }))
      .def("describe", &Recipe::describe)
      .def("delayed_ceiling",
           [](const Recipe& recipe, const std::string& tensor) {
             return recipe.delayed_ceiling(kind_of(tensor));
           })
      .def_readonly("seed", &Recipe::seed)
      .def_readonly("amax_history_len", &Recipe::amax_history_len)
      .def_readonly("uses_latest_amax", &Recipe::uses_latest_amax)
      .def_readonly("reduce_amax", &Recipe::reduce_amax);

  py::enum_<LayerKind>(module, "LayerKind")
      .value("OTHER", LayerKind::kOther)
      .value("LINEAR", LayerKind::kLinear)
      .value("TRANSPOSED_LINEAR", LayerKind::kTransposedLinear)
      .value("UNREACHABLE", LayerKind::kUnreachable);

  py::class_<GemmCasts>(module, "GemmCasts")
      .def_readonly("casts", &GemmCasts::casts)
      .def("disabled", &GemmCasts::disabled)
      .def("suits_fp8_gemm", &GemmCasts::suits_fp8_gemm)
      .def("describe", [](const GemmCasts& casts, int gemm, bool has_fp8_gemm) {
        return casts.describe(static_cast<config::Gemm>(gemm), has_fp8_gemm);
      });
}

}  // namespace

void bind_selection(py::module_& module) {
  bind_casts(module);

  py::class_<NamedTensor>(module, "NamedTensor")
      .def_readonly("layer", &NamedTensor::layer)
      .def_property_readonly("tensor", [](const NamedTensor& x) { return name_of(x.tensor); })
      .def_property_readonly("owner", [](const NamedTensor& x) { return x.source.layer; })
      .def_property_readonly("parameter", [](const NamedTensor& x) { return x.source.parameter; });

  py::class_<LayerPlan>(module, "LayerPlan")
      .def_readonly("owner", &LayerPlan::layer)
      .def_readonly("name", &LayerPlan::name)
      .def_readonly("kind", &LayerPlan::kind)
      .def_readonly("gemms", &LayerPlan::gemms)
      .def_readonly("plugins", &LayerPlan::plugins)
      .def("named", [](const LayerPlan& plan, const std::string& tensor) {
        const config::TensorKind kind = kind_of(tensor);
        return NamedTensor{
            {plan.layer, config::is_of_parameter(kind) ? "weight" : ""}, plan.name, kind};
      });

  py::class_<DumpRequest>(module, "DumpRequest")
      .def_readonly("of", &DumpRequest::of)
      .def_readonly("cast", &DumpRequest::cast)
      .def("parts_due", &parts_due);

  py::class_<AmaxSite>(module, "AmaxSite")
      .def_readonly("of", &AmaxSite::of)
      .def_readonly("is_simulated", &AmaxSite::is_simulated);

  module.def("site_name", [](const std::string& layer, const std::string& tensor) {
    return capture::site_name(layer, kind_of(tensor));
  });

  py::class_<Selection>(module, "Selection")
      .def(py::init([](const config::Config& config, const PythonModel& model, const Recipe& recipe,
                       const std::vector<LayerKind>& kinds) {
        return capture::select_slots(config, model.layers, recipe, kinds);
      }))
      .def_static("of_one_layer",
                  [](const config::Config& config, const std::string& name, const Recipe& recipe) {
                    return capture::select_slots(config, {{.name = name, .parameters = {"weight"}}},
                                                 recipe, {LayerKind::kLinear});
                  })
      .def("slots", &slots_of)
      .def_readonly("warnings", &Selection::warnings)
      .def_readonly("recipe", &Selection::recipe)
      .def_readonly("layers", &Selection::layers)
      .def_readonly("dumps", &Selection::dumps)
      .def_readonly("amax_sites", &Selection::amax_sites);
}

}  // namespace dlinspect::bindings
