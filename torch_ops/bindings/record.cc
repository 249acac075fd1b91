// Steps as Python values: rows for `read`, and metrics for loggers.
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <string>

#include "csrc/record/reader.h"
#include "torch_ops/bindings/bindings.h"

namespace dlinspect::bindings {
namespace {

using record::SlotRecord;
using record::StepRecord;
using record::Value;

// A long run repeats a few names in millions of rows.
py::object interned(const std::string& text) {
  PyObject* object = py::str(text).release().ptr();
  PyUnicode_InternInPlace(&object);
  return py::reinterpret_steal<py::object>(object);
}

// As nvdlfw-inspect names its metrics, so that dashboards keep working.
std::string metric_name(const SlotRecord* slot, const std::string& stat) {
  return slot != nullptr ? slot->layer + "_" + slot->tensor + "_" + stat : stat;
}

py::dict scalars_of(const StepRecord& step, bool with_histogram_bins) {
  py::dict scalars;
  record::for_each_row(step, [&](const SlotRecord* slot, const Value& value) {
    if (with_histogram_bins || !value.stat.starts_with(kHistogramName)) {
      scalars[py::str(metric_name(slot, value.stat))] = value.value;
    }
  });
  return scalars;
}

// The lowest exponent, and the counts from there on without gaps.
py::dict histograms_of(const StepRecord& step) {
  py::dict histograms;
  for (const SlotRecord& slot : step.slots) {
    if (!slot.histogram || slot.histogram->empty()) continue;
    const int lowest = slot.histogram->front().exponent;
    std::vector<int64_t> counts(slot.histogram->back().exponent - lowest + 1);
    for (const auto& [exponent, count] : *slot.histogram) counts[exponent - lowest] = count;
    histograms[py::str(metric_name(&slot, std::string(kHistogramName)))] =
        py::make_tuple(lowest, counts);
  }
  return histograms;
}

py::tuple read_rows(const std::filesystem::path& run) {
  py::list rows;
  const Words warnings = record::read_run(run, [&](StepRecord&& step) {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    append_rows(step, rows);
  });
  return py::make_tuple(rows, warnings);
}

}  // namespace

void append_rows(const StepRecord& record, py::list& rows) {
  py::dict shared;
  for (const char* key : {"step", "layer", "tensor", "stat", "value", "rank", "source_rank"}) {
    shared[interned(key)] = py::none();
  }
  shared["step"] = record.step;
  shared["rank"] = record.rank;
  const py::object stat_key = interned("stat");
  const py::object value_key = interned("value");
  const SlotRecord* current = nullptr;
  record::for_each_row(record, [&](const SlotRecord* slot, const Value& value) {
    if (std::exchange(current, slot) != slot) {
      shared["layer"] = slot != nullptr ? interned(slot->layer) : py::none();
      shared["tensor"] = slot != nullptr ? interned(slot->tensor) : py::none();
    }
    const auto row = py::reinterpret_steal<py::dict>(PyDict_Copy(shared.ptr()));
    if (!row) throw py::error_already_set();
    row[stat_key] = interned(value.stat);
    row[value_key] = value.value;
    if (value.source_rank) row["source_rank"] = *value.source_rank;
    rows.append(row);
  });
}

void bind_record(py::module_& module) {
  module.def("read_rows", &read_rows);
  py::class_<StepRecord>(module, "Step")
      .def_readonly("number", &StepRecord::step)
      .def("scalars", &scalars_of, py::arg("with_histogram_bins"))
      .def("histograms", &histograms_of);
}

}  // namespace dlinspect::bindings
