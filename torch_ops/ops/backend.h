// The kernels of one kind of device, behind PyTorch's types. Tensors passed to a backend are
// checked already, and on its device.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>

#include "csrc/straggler/clock.h"
#include "kernels/common/cast_spec.h"
#include "kernels/common/exchange.h"
#include "kernels/common/statistics.h"
#include "kernels/common/tensor_view.h"

namespace dlinspect::ops {

class Backend {
 public:
  virtual ~Backend() = default;
  virtual void initialize(const StateSpec& spec, const at::Tensor& state) const = 0;
  virtual void observe(const TensorView& x, const at::Tensor& state, StateShape shape) const = 0;
  virtual void evaluate(const at::Tensor& state, std::span<const StatRef> stats,
                        const at::Tensor& values) const = 0;
  virtual void pack_round(const exchange::Buffers& buffers, int round, at::Device device) const = 0;
  virtual void cast(const CastJob& job, at::Device device) const = 0;
  virtual void dequantize(const CastJob& job, at::Device device) const = 0;

  // Whether torch._scaled_mm runs there.
  [[nodiscard]] virtual bool has_fp8_gemm(at::Device device) const = 0;

  // It marks moments among the device's work.
  [[nodiscard]] virtual std::unique_ptr<straggler::Clock> make_clock() const = 0;

  // Readies the calling thread, for good, to wait on `device` without disturbing the others.
  virtual void adopt_background_thread(at::Device /*device*/) const {}
};

// Each backend registers itself from its own file, so a CPU-only build just leaves one out.
bool register_backend(at::DeviceType type, const Backend* backend) noexcept;

C10_EXPORT bool has_backend(at::DeviceType type);

// Throws if this build has no kernels for the device.
C10_EXPORT const Backend& backend_for(at::Device device);

}  // namespace dlinspect::ops
