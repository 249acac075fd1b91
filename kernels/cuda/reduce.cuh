// Merges the summaries of all threads of a grid into a state, in an order that the launch shape
// alone decides. Floating-point atomics would give different bits from run to run.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/common/state.h"
#include "kernels/cuda/launch.cuh"

namespace dlinspect::cuda {

struct SummaryWords {
  int64_t words[kSummaryWords];
};

// Where blocks leave their results for the last one to finish.
struct Workspace {
  SummaryWords partials[kMaxBlocks];
  unsigned finished_blocks;  // 0 between launches
};

// Volatile, because another block wrote these words and this one's L1 cache may hold older ones.
__device__ inline Summary load_fresh(const volatile int64_t* words) {
  SummaryWords copy;
#pragma unroll
  for (int i = 0; i < kSummaryWords; ++i) copy.words[i] = words[i];
  return bit_cast<Summary>(copy);
}

__device__ inline void publish(const Summary& summary, volatile int64_t* words) {
  const auto copy = bit_cast<SummaryWords>(summary);
#pragma unroll
  for (int i = 0; i < kSummaryWords; ++i) words[i] = copy.words[i];
  __threadfence();
}

// The result of the first `lanes` lanes is in lane 0.
__device__ inline Summary reduce_warp(Summary summary, int lanes) {
#pragma unroll 1
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    auto other = bit_cast<SummaryWords>(summary);
#pragma unroll
    for (int64_t& word : other.words) word = __shfl_down_sync(kWholeWarp, word, distance);
    merge(summary, bit_cast<Summary>(other));
  }
  return summary;
}

// The result is in thread 0. Two calls need a barrier between them.
__device__ inline Summary reduce_block(Summary summary) {
  constexpr int kWarps = kThreadsPerBlock / kWarpSize;
  __shared__ Summary of_warp[kWarps];
  summary = reduce_warp(summary, kWarpSize);
  if (threadIdx.x % kWarpSize == 0) of_warp[threadIdx.x / kWarpSize] = summary;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return summary;
  return reduce_warp(threadIdx.x < kWarps ? of_warp[threadIdx.x] : Summary{}, kWarps);
}

// For one thread. The lock matters when a shared module runs on two streams at once.
__device__ inline void merge_into_state(const Summary& summary, int64_t* state) {
  auto* lock = reinterpret_cast<AtomicWord*>(state + kLockWord);
  while (atomicCAS(lock, AtomicWord{0}, AtomicWord{1}) != 0) {
  }
  __threadfence();
  Summary total = load_fresh(state + kSummaryWord);
  merge(total, summary);
  publish(total, state + kSummaryWord);
  atomicExch(lock, AtomicWord{0});
}

__device__ inline void reduce_grid(Summary summary, Workspace& workspace, int64_t* state) {
  summary = reduce_block(summary);
  if (gridDim.x > 1) {
    __shared__ bool is_last_block;
    if (threadIdx.x == 0) {
      publish(summary, workspace.partials[blockIdx.x].words);
      is_last_block = atomicInc(&workspace.finished_blocks, gridDim.x - 1) == gridDim.x - 1;
      __threadfence();
    }
    __syncthreads();
    if (!is_last_block) return;
    summary = {};
    for (unsigned block = threadIdx.x; block < gridDim.x; block += kThreadsPerBlock) {
      merge(summary, load_fresh(workspace.partials[block].words));
    }
    summary = reduce_block(summary);
  }
  if (threadIdx.x == 0) merge_into_state(summary, state);
}

}  // namespace dlinspect::cuda
