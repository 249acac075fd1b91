#pragma once

#include <cstdint>

#include "kernels/common/block_range.h"
#include "kernels/common/tensor_view.h"
#include "kernels/cpu/observe.h"

namespace dlinspect::cpu {

// The largest dynamic range within any block of `x`; see Note [Magnitude keys] for the result.
uint64_t widest_block(const Matrix& x, BlockSpec spec, ParallelFor parallel_for);

}  // namespace dlinspect::cpu
