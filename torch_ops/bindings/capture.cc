// Capture for Python. Whatever may wait, for the writer or for other ranks, releases the GIL.
#include "torch_ops/capture/capture.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/pybind.h>

#include "csrc/naming/walker.h"
#include "torch_ops/bindings/bindings.h"
#include "torch_ops/capture/rendezvous.h"
#include "torch_ops/ops/backend.h"

namespace dlinspect::bindings {

using capture::Capture;
using capture::CaptureOptions;
using capture::GroupOptions;

namespace {

// The arguments of NonFiniteError, or None.
py::object alarm_of(const std::optional<record::StepRecord>& line) {
  if (!line || !line->origin) return py::none();
  const record::Origin& origin = *line->origin;
  const auto or_none = [](const std::string& text) {
    return text.empty() ? std::nullopt : std::optional(text);
  };
  return py::make_tuple(diagnose::describe_with_advice(origin, line->step, line->rank), line->step,
                        or_none(origin.layer), or_none(origin.tensor), origin.micro_batch,
                        line->rank);
}

}  // namespace

void bind_capture(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> without_gil;

  py::class_<GroupOptions>(module, "GroupOptions")
      .def(py::init<std::string, at::Device, int32_t, int32_t>(), py::arg("name"),
           py::arg("device"), py::arg("tensor_parallel_size"), py::arg("tensor_parallel_rank"));

  py::class_<CaptureOptions>(module, "CaptureOptions")
      .def(py::init<>())
      .def_readwrite("log_dir", &CaptureOptions::log_dir)
      .def_readwrite("start_step", &CaptureOptions::start_step)
      .def_readwrite("has_loggers", &CaptureOptions::has_loggers)
      .def_readwrite("rank", &CaptureOptions::rank)
      .def_readwrite("group", &CaptureOptions::group)
      .def_readwrite("group_rank", &CaptureOptions::group_rank)
      .def_readwrite("group_size", &CaptureOptions::group_size)
      .def_readwrite("per_rank", &CaptureOptions::per_rank)
      .def_readwrite("on_delay", &CaptureOptions::on_delay)
      .def_readwrite("warns_of_origins", &CaptureOptions::warns_of_origins)
      .def_readwrite("has_alarm", &CaptureOptions::has_alarm)
      .def_readwrite("sync", &CaptureOptions::sync);

  py::class_<Capture>(module, "Capture")
      .def(py::init([](const config::Config& config, const capture::Selection& selection,
                       const PythonModel& model, const CaptureOptions& options) {
        const py::gil_scoped_release release;
        return std::make_unique<Capture>(config, selection, naming::names_of(model.layers),
                                         options);
      }))
      .def_property_readonly("local_slots", &Capture::local_slots)
      .def_property_readonly("run_folder", &Capture::run_folder)
      .def_property_readonly("amax_sites", &Capture::amax_sites)
      .def_property_readonly("step", &Capture::step)
      .def("is_due", &Capture::is_due)
      .def("set_copy", &Capture::set_copy)
      .def("set_placed", &Capture::set_placed)
      .def(
          "state",
          [](Capture& self, size_t slot, at::Device device) {
            return self.arenas().state(slot, device);
          },
          without_gil)
      .def(
          "clear", [](Capture& self) { self.arenas().clear(); }, without_gil)
      .def(
          "clear_weight_gradients", [](Capture& self) { self.arenas().clear_weight_gradients(); },
          without_gil)
      .def("drop_unused_host_arena", [](Capture& self) { self.arenas().drop_unused_host_arena(); })
      .def("end_step", &Capture::end_step, without_gil)
      .def("note_scalars", &Capture::note_scalars, without_gil)
      .def("note_skip", &Capture::note_skip, without_gil)
      .def("log", &Capture::log, without_gil)
      .def("check_alarm_at_end", &Capture::check_alarm_at_end, without_gil)
      .def("take_alarm", [](Capture& self) { return alarm_of(self.take_alarm()); })
      .def("flush", &Capture::flush, py::arg("is_last") = false, without_gil)
      .def(
          "close", [](Capture& self) { self.writer().close(); }, without_gil)
      .def(
          "next_for_loggers", [](Capture& self) { return self.writer().next_for_loggers(); },
          without_gil)
      .def("take_origin_warnings",
           [](Capture& self) { return as_text(self.take_origin_warnings()); })
      .def("take_warnings", [](Capture& self) { return as_text(self.take_warnings()); });

  module.def("has_fp8_gemm",
             [](at::Device device) { return ops::backend_for(device).has_fp8_gemm(device); });
  module.def("withdraw", &capture::withdraw, without_gil);
}

}  // namespace dlinspect::bindings
