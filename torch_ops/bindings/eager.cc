// What eager hooks do at every layer. Between two GEMMs Python's code has left the cache, and there
// it would cost as much as reading the tensors.
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_cpp_function.h>

#include <algorithm>
#include <optional>
#include <thread>
#include <vector>

#include "torch_ops/bindings/bindings.h"
#include "torch_ops/bindings/eager_slot.h"
#include "torch_ops/bindings/gradient_hooks.h"
#include "torch_ops/bindings/layer_input.h"

namespace dlinspect::bindings {
namespace {

// Made once, since a name that is not interned is looked up slowly.
struct EagerNames {
  static const EagerNames& get() {
    static const EagerNames names;
    return names;
  }

  py::handle due = PyUnicode_InternFromString("due");
  py::handle on_gpu = PyUnicode_InternFromString("on_gpu");
  py::handle plain_state = PyUnicode_InternFromString("plain_state");
  py::handle evaluating = PyUnicode_InternFromString("evaluating");
  py::handle training = PyUnicode_InternFromString("training");
  py::handle hooks_natively = PyUnicode_InternFromString("hooks_natively");
  py::handle forward_hooks = PyUnicode_InternFromString("_forward_hooks");
};

bool is_set(const py::object& object, py::handle name) {
  return object.attr(name).ptr() == Py_True;
}

const at::Tensor& unpacked(const py::handle& tensor) { return THPVariable_Unpack(tensor.ptr()); }

// An `Observer` that wants this call of its layer.
struct WantedSlot {
  const py::object& observer;
  py::object state;  // its `plain_state`

  void observe(const py::object& x) const {
    if (state.is_none() || !observe_plain(x, unpacked(state), true)) {
      observer.attr("observe")(x, true);
    }
  }
};

std::optional<WantedSlot> if_wanted(const py::object& observer) {
  if (observer.is_none()) return {};
  const EagerNames& names = EagerNames::get();
  WantedSlot slot{observer, observer.attr(names.plain_state)};
  if (!slot.state.is_none() &&
      !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) {
    if (is_set(observer, names.due)) return slot;
    if (!is_set(observer, names.on_gpu)) return {};
  }
  return observer.attr("wants_call")().cast<bool>() ? std::optional(slot) : std::nullopt;
}

// Such an output's base has other users, whose gradients are not the output's.
bool is_view_of_input(const at::Tensor& y, const at::Tensor& x) {
  if (y.is_same(x)) return false;
  return y._base().is_same(x) || (x.is_view() && y._base().is_same(x._base()));
}

// The fields of `_Region` in dlinspect/_gradients.py.
py::object as_fields(const std::optional<ViewRegion>& region) {
  if (!region) return py::none();
  const auto listed = [](at::IntArrayRef sizes) { return sizes.vec(); };
  return py::make_tuple(region->is_whole, listed(region->base_strides), listed(region->shape),
                        listed(region->strides), region->offset);
}

class EagerLayer {
 public:
  // `slots` holds an `Observer` by the name of each watched tensor.
  EagerLayer(const py::dict& slots, py::object passes, py::object gradients, bool is_linear)
      : activation_(slots.attr("get")("activation")),
        output_(slots.attr("get")("output")),
        gradient_(slots.attr("get")("gradient")),
        dgrad_(slots.attr("get")("dgrad")),
        passes_(std::move(passes)),
        gradients_(std::move(gradients)),
        tensors_(py::module_::import("dlinspect._tensors")),
        is_linear_(is_linear) {}

  void enter(const py::object& args, const py::object& kwargs) {
    const auto activation = if_wanted(activation_);
    const auto dgrad = if_wanted(dgrad_);
    if (!(activation || dgrad) || !counts()) return;
    py::object x = first_floating(args);
    if (x.is_none()) x = first_floating(kwargs);
    if (activation && !x.is_none()) activation->observe(x);
    if (!dgrad) return;
    std::optional<LayerInput> input;
    if (!x.is_none() && has_gradient(unpacked(x))) input.emplace(unpacked(x));
    calls_.push_back({std::this_thread::get_id(), std::move(input)});
  }

  void leave(const py::object& module, const py::object& args, const py::object& result) {
    const auto output = if_wanted(output_);
    const auto gradient = if_wanted(gradient_);
    const auto dgrad = if_wanted(dgrad_);
    if (!(output || gradient || dgrad) || !counts()) return;
    const py::object y = first_floating(result);
    if (dgrad) watch_input(result, y, *dgrad);
    if (y.is_none()) return;
    if (output) output->observe(y);
    if (gradient && has_gradient(unpacked(y))) watch_output(module, args, unpacked(y), *gradient);
  }

  // Forgets the calls that an exception ended, as a checkpoint's recomputation does.
  void end_step() { const std::vector<Call> unfinished = std::exchange(calls_, {}); }

 private:
  struct Call {
    std::thread::id thread;
    std::optional<LayerInput> input;
  };

  static bool has_gradient(const at::Tensor& x) {
    return x.requires_grad() && at::GradMode::is_enabled();
  }

  // As `Passes.counts`.
  [[nodiscard]] bool counts() const {
    const EagerNames& names = EagerNames::get();
    if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Tracer)) return false;
    return !is_set(passes_, names.evaluating) &&
           (at::GradMode::is_enabled() || is_set(passes_, names.training));
  }

  [[nodiscard]] py::object first_floating(const py::object& value) const {
    const bool is_tuple = PyTuple_CheckExact(value.ptr()) && PyTuple_GET_SIZE(value.ptr()) > 0;
    const py::handle first = is_tuple ? PyTuple_GET_ITEM(value.ptr(), 0) : value.ptr();
    if (THPVariable_CheckExact(first.ptr()) && unpacked(first).is_floating_point()) {
      return py::reinterpret_borrow<py::object>(first);
    }
    return tensors_.attr("first_floating")(value);
  }

  [[nodiscard]] bool hooks_natively(const WantedSlot& slot) const {
    return !slot.state.is_none() && !has_met_compiled_autograd() &&
           is_set(gradients_, EagerNames::get().hooks_natively);
  }

  void watch(const at::Tensor& y, const WantedSlot& slot, bool is_borrowed) const {
    const at::Tensor base = writable_base(y);
    if (base.defined()) {
      gradients_.attr("watch_view")(y, base, as_fields(ViewRegion(y, base)), slot.observer,
                                    is_borrowed);
    } else if (!is_plain(y) || !hooks_natively(slot) ||
               !hook_gradient(y, slot.observer, unpacked(slot.state))) {
      gradients_.attr("watch")(y, slot.observer);
    }
  }

  void watch_output(const py::object& module, const py::object& args, const at::Tensor& y,
                    const WantedSlot& slot) const {
    const py::object x = y.is_view() ? first_floating(args) : py::none();
    const bool is_borrowed = !x.is_none() && is_view_of_input(y, unpacked(x));
    // Nothing else uses the base of a Linear's output, so one hook on that is enough.
    const at::Tensor base =
        is_linear_ && !is_borrowed && is_plain(y) ? writable_base(y) : at::Tensor();
    const bool is_only_reshaped = base.defined() && base.dim() > 0 && y.dim() > 0 &&
                                  base.size(-1) == y.size(-1) && ViewRegion(y, base).is_whole &&
                                  py::len(module.attr(EagerNames::get().forward_hooks)) == 1;
    watch(is_only_reshaped ? base : y, slot, is_borrowed);
  }

  // A hook on the input would see the sum over all its users, the residual branch included. An
  // alias would separate them, but reorders that sum and so changes training's bits.
  void watch_input(const py::object& result, const py::object& y, const WantedSlot& slot) {
    const std::optional<LayerInput> input = pop_call();
    if (!input) return;
    if (!y.is_none() && input->is_unchanged(unpacked(y))) {
      watch(unpacked(y), slot, false);
      return;
    }
    const std::vector<Sender> senders =
        input->senders(y.is(result) && !y.is_none()
                           ? std::vector{unpacked(y)}
                           : tensors_.attr("all_tensors")(result).cast<std::vector<at::Tensor>>());
    if (hooks_natively(slot)) {
      hook_shares(senders, slot.observer, unpacked(slot.state));
      return;
    }
    py::list listed;
    for (const auto& [node, index, region] : senders) {
      PyObject* object = torch::autograd::functionToPyObject(node);
      if (object == nullptr) throw py::error_already_set();
      listed.append(
          py::make_tuple(py::reinterpret_steal<py::object>(object), index, as_fields(region)));
    }
    gradients_.attr("watch_shares")(listed, slot.observer);
  }

  std::optional<LayerInput> pop_call() {
    const auto found = std::ranges::find(calls_.rbegin(), calls_.rend(), std::this_thread::get_id(),
                                         &Call::thread);
    if (found == calls_.rend()) return {};
    std::optional<LayerInput> input = std::move(found->input);
    calls_.erase(std::next(found).base());
    return input;
  }

  py::object activation_;
  py::object output_;
  py::object gradient_;
  py::object dgrad_;
  py::object passes_;
  py::object gradients_;
  py::object tensors_;
  bool is_linear_;
  std::vector<Call> calls_;  // innermost last; the GIL guards them
};

}  // namespace

void bind_eager(py::module_& module) {
  module.def("observe_plain", &observe_plain);
  py::class_<VersionWatch>(module, "VersionWatch")
      .def(py::init<const at::Tensor&>())
      .def("written", &VersionWatch::written);
  py::class_<EagerLayer>(module, "EagerLayer")
      .def(py::init<const py::dict&, py::object, py::object, bool>())
      .def("enter", &EagerLayer::enter)
      .def("leave", &EagerLayer::leave)
      .def("end_step", &EagerLayer::end_step);
}

}  // namespace dlinspect::bindings
