// The CPU kernels' entry point.
#pragma once

#include <cstdint>
#include <functional>

#include "kernels/common/state.h"
#include "kernels/common/tensor_view.h"

namespace dlinspect::cpu {

using RangeTask = std::function<void(int64_t begin, int64_t end)>;

// Covers [0, count) with calls of `task`, split in any way and on any threads.
using ParallelFor = void (*)(int64_t count, const RangeTask& task);

inline void run_serially(int64_t count, const RangeTask& task) { task(0, count); }

// Merges `x` into `state` if its gate is open. The result does not depend on `parallel_for`.
// Several threads may observe into one state.
void observe(const TensorView& x, int64_t* state, StateShape shape, ParallelFor parallel_for);

// The SIMD instruction set in use, such as "AVX2".
const char* simd_target();

}  // namespace dlinspect::cpu
