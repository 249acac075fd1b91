// Calls of torch.ops.dlinspect through the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <string>
#include <vector>

namespace dlinspect::call {

inline at::Tensor new_state(const std::vector<std::string>& names, at::Device device) {
  static const auto op =
      c10::Dispatcher::singleton()
          .findSchemaOrThrow("dlinspect::new_state", "")
          .typed<at::Tensor(const std::vector<std::string>&, std::optional<at::Device>)>();
  return op.call(names, device);
}

inline void observe(const at::Tensor& x, const at::Tensor& state, bool fwd) {
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("dlinspect::observe", "")
                             .typed<void(const at::Tensor&, const at::Tensor&, bool)>();
  op.call(x, state, fwd);
}

}  // namespace dlinspect::call
