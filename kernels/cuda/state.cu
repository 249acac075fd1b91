#include <algorithm>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/observe.h"

namespace dlinspect::cuda {
namespace {

// Passed by value, since a copy from host memory would wait for the stream.
struct StatBatch {
  int count;
  StatRef stats[kThreadsPerBlock];
};

__global__ void initialize_kernel(const __grid_constant__ StateSpec spec, int64_t* state) {
  for (int word = static_cast<int>(threadIdx.x); word < spec.shape().words();
       word += kThreadsPerBlock) {
    state[word] = spec.initial_word(word);
  }
}

__global__ void evaluate_kernel(const int64_t* state, const __grid_constant__ StatBatch batch,
                                double* values) {
  const int i = static_cast<int>(threadIdx.x);
  if (i < batch.count) values[i] = evaluate(batch.stats[i], state);
}

}  // namespace

void initialize_state(const StateSpec& spec, int64_t* state, void* stream) {
  launch(initialize_kernel, 1, stream, spec, state);
}

void evaluate_stats(const int64_t* state, std::span<const StatRef> stats, double* values,
                    void* stream) {
  for (size_t first = 0; first < stats.size(); first += kThreadsPerBlock) {
    StatBatch batch{};
    batch.count = static_cast<int>(std::min<size_t>(kThreadsPerBlock, stats.size() - first));
    std::copy_n(&stats[first], batch.count, batch.stats);
    launch(evaluate_kernel, 1, stream, state, batch, values + first);
  }
}

}  // namespace dlinspect::cuda
