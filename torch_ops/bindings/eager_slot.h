// Observing from eager hooks, without the dispatcher or Python where a tensor allows it.
#pragma once

#include <c10/core/SafePyObject.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/PyInterpreter.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <utility>

#include "torch_ops/bindings/bindings.h"
#include "torch_ops/ops/arguments.h"
#include "torch_ops/ops/backend.h"

namespace dlinspect::bindings {

// No subclass, wrapper, lazy bit or mode has a say in what its memory means.
inline bool is_plain(const at::Tensor& x) {
  const c10::DispatchKeySet keys = x.key_set() -
                                   c10::autograd_dispatch_keyset_with_ADInplaceOrView -
                                   c10::autocast_dispatch_keyset;
  const c10::DispatchKey key = keys.highestPriorityTypeId();
  return (key == c10::DispatchKey::CPU || key == c10::DispatchKey::CUDA) &&
         !c10::impl::TorchDispatchModeTLS::any_modes_set();
}

// Returns false for all that it leaves to the op, whose caller knows what to do about a failure.
inline bool try_to_observe(const at::Tensor& x, const at::Tensor& state) {
  const std::optional<StateShape> shape = StateShape::of_length(state.numel());
  if (!shape || !is_plain(x) || !x.is_floating_point() || x.device() != state.device())
    return false;
  try {
    ops::backend_for(x.device()).observe(ops::view_of(x), state, *shape);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

inline bool observe_plain(const py::handle& object, const at::Tensor& state, bool fwd) {
  if (!THPVariable_CheckExact(object.ptr())) return false;
  if (fwd && ops::is_recomputing()) return true;
  const at::Tensor& x = THPVariable_Unpack(object.ptr());
  const py::gil_scoped_release release;
  return try_to_observe(x, state);
}

// An `Observer` and its `plain_state`, for an autograd hook to hold.
class GradientSlot {
 public:
  GradientSlot(py::object observer, at::Tensor state)
      : observer_(observer.release().ptr(), getPyInterpreter()), state_(std::move(state)) {}

  void observe(const at::Tensor& gradient) const {
    if (!gradient.defined() || try_to_observe(gradient, state_)) return;
    const py::gil_scoped_acquire gil;
    py::handle(observer_.ptr(getPyInterpreter())).attr("observe")(gradient, false);
  }

  void refuse(const c10::Error& error) const {
    const std::string_view message = error.what_without_backtrace();
    const py::gil_scoped_acquire gil;
    py::handle(observer_.ptr(getPyInterpreter()))
        .attr("refuse")(message.substr(0, message.find('\n')));
  }

 private:
  c10::SafePyObject observer_;  // nodes die without the GIL
  at::Tensor state_;
};

}  // namespace dlinspect::bindings
