// Marks are CUDA events. A failed call costs a sample and never throws: PyTorch reports a broken
// device soon enough, at the operation that the user would look at.
#include "torch_ops/ops/cuda_clock.h"

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <tuple>
#include <vector>

namespace dlinspect::ops {
namespace {

bool succeeded(cudaError_t result) {
  if (result != cudaSuccess) std::ignore = cudaGetLastError();
  return result == cudaSuccess;
}

class CudaClock final : public straggler::Clock {
 public:
  ~CudaClock() override {
    for (cudaEvent_t event : events_) succeeded(cudaEventDestroy(event));
  }

  // The device is the first that the process is seen to use. Asking sooner would give every rank a
  // context on GPU 0.
  void follow_caller() override {
    const c10::DeviceIndex device = stream_ ? stream_->device_index() : c10::cuda::current_device();
    if (stream_ || c10::cuda::hasPrimaryContext(device)) {
      stream_ = c10::cuda::getCurrentCUDAStream(device);
    }
  }

  std::optional<Mark> mark() override {
    if (!stream_) return std::nullopt;
    const c10::cuda::CUDAGuard guard(stream_->device_index());
    if (is_capturing(*stream_)) return std::nullopt;
    if (unused_.empty()) {
      cudaEvent_t event = nullptr;
      if (!succeeded(cudaEventCreate(&event))) return std::nullopt;
      unused_.push_back(std::ssize(events_));
      events_.push_back(event);
    }
    const Mark mark = unused_.back();
    if (!succeeded(cudaEventRecord(events_[mark], stream_->stream()))) return std::nullopt;
    unused_.pop_back();
    return mark;
  }

  // Asking about an event would end a capture.
  bool has_passed(Mark mark) override {
    return stream_ && !is_capturing(c10::cuda::getCurrentCUDAStream(stream_->device_index())) &&
           succeeded(cudaEventQuery(events_[mark]));
  }

  double seconds(Mark from, Mark to) override {
    float milliseconds = 0;
    const bool is_read = succeeded(cudaEventElapsedTime(&milliseconds, events_[from], events_[to]));
    return is_read ? 1e-3 * milliseconds : -1;
  }

  void release(Mark mark) override { unused_.push_back(mark); }

  void synchronize() override {
    follow_caller();
    if (!stream_) return;
    const c10::cuda::CUDAGuard guard(stream_->device_index());
    succeeded(cudaDeviceSynchronize());
  }

 private:
  static bool is_capturing(const c10::cuda::CUDAStream& stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    return !succeeded(cudaStreamIsCapturing(stream.stream(), &status)) ||
           status != cudaStreamCaptureStatusNone;
  }

  std::optional<c10::cuda::CUDAStream> stream_;
  std::vector<cudaEvent_t> events_;
  std::vector<Mark> unused_;
};

}  // namespace

std::unique_ptr<straggler::Clock> make_cuda_clock() { return std::make_unique<CudaClock>(); }

}  // namespace dlinspect::ops
