#include "torch_ops/ops/backend.h"

#include <array>

namespace dlinspect::ops {
namespace {

constinit std::array<const Backend*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> backends{};

}  // namespace

bool register_backend(at::DeviceType type, const Backend* backend) noexcept {
  backends[static_cast<size_t>(type)] = backend;
  return true;
}

bool has_backend(at::DeviceType type) { return backends[static_cast<size_t>(type)] != nullptr; }

const Backend& backend_for(at::Device device) {
  const Backend* backend = backends[static_cast<size_t>(device.type())];
  TORCH_CHECK_NOT_IMPLEMENTED(
      backend != nullptr, "dlinspect has no kernels for a tensor on ", device,
      device.is_cuda() ? ": it was built without CUDA; put nvcc on PATH and build it again"
                       : "; it runs on CPU and CUDA");
  return *backend;
}

}  // namespace dlinspect::ops
