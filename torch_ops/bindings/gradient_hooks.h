// Autograd hooks that observe a gradient without Python. dlinspect/_gradients.py has the Python
// ones, for compiled autograd and for observers that are Python themselves.
#pragma once

#include <vector>

#include "torch_ops/bindings/eager_slot.h"
#include "torch_ops/bindings/layer_input.h"

namespace dlinspect::bindings {

// Compiled autograd can run only Python's hooks, so once it has met one of these we keep to those.
bool has_met_compiled_autograd();

// As `y.register_hook` would. Returns false if that is needed.
bool hook_gradient(const at::Tensor& y, const py::object& observer, const at::Tensor& state);

// Observes the sum of what the senders send.
void hook_shares(const std::vector<Sender>& senders, const py::object& observer,
                 const at::Tensor& state);

}  // namespace dlinspect::bindings
