#pragma once

#include <cstdint>

#include "kernels/common/state.h"
#include "kernels/common/tensor_view.h"

namespace dlinspect::cuda {

// Merges `x` into those of the state's block statistics that its gate asks for.
void observe_block_ranges(const Matrix& x, int64_t* state, StateShape shape, void* stream);

}  // namespace dlinspect::cuda
