// dlinspect._C.throughput
#include <pybind11/stl.h>

#include "csrc/config/yaml.h"
#include "csrc/model/catalog.h"
#include "csrc/model/hugging_face.h"
#include "csrc/throughput/meter.h"
#include "csrc/throughput/utilisation.h"
#include "torch_ops/bindings/bindings.h"

namespace dlinspect::bindings {
namespace {

using model::Transformer;
using throughput::Meter;
using throughput::Reading;

// These two return the shape and their warnings.
std::pair<Transformer, Words> find_model(const std::string& name) {
  Words warnings;
  const Transformer shape = model::find_model(name, warnings);
  return {shape, warnings};
}

std::pair<Transformer, Words> read_config(const std::string& json) {
  Words warnings;
  const Transformer shape =
      model::read_hugging_face_config(config::parse_yaml(json, "the model's config"), warnings);
  return {shape, warnings};
}

double peak_flops(const std::string& accelerator, const std::string& precision) {
  constexpr std::string_view kRemedy = "pass peak_tflops";
  return model::Hardware()
      .accelerator(accelerator, kRemedy)
      .peak_flops(model::parse_precision(precision), kRemedy);
}

Meter make_meter(std::optional<Transformer> shape, const std::string& attention,
                 std::optional<double> flops_per_token, std::optional<double> peak,
                 int64_t accelerators, int64_t replicas, size_t window) {
  return Meter({shape, model::parse_attention_count(attention), flops_per_token, peak, accelerators,
                replicas, window});
}

void bind_throughput(py::module_& module) {
  const py::class_<Transformer> transformer(module, "Transformer");
  py::class_<Reading>(module, "Reading")
      .def_readonly("step_s", &Reading::step_s)
      .def_readonly("tokens_per_s", &Reading::tokens_per_s)
      .def_readonly("flops_per_accelerator_s", &Reading::flops_per_accelerator_s)
      .def_readonly("mfu", &Reading::mfu);
  py::class_<Meter>(module, "Meter")
      .def(py::init(&make_meter))
      .def("add_batch", &Meter::add_batch)
      .def("end_step", &Meter::end_step)
      .def("skip", &Meter::skip);
  module.def("find_model", &find_model);
  module.def("read_config", &read_config);
  module.def("peak_flops", &peak_flops);
  module.def("above_peak_warning", &throughput::above_peak_warning);
}

const Submodule kThroughputSubmodule("throughput", bind_throughput);

}  // namespace
}  // namespace dlinspect::bindings
