#pragma once

#include "kernels/common/exchange.h"

namespace dlinspect::cuda {

// Enqueues `exchange::pack` for every slot. The buffers are device memory.
void pack_round(const exchange::Buffers& buffers, int round, void* stream);

}  // namespace dlinspect::cuda
