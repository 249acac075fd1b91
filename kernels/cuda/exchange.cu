#include "kernels/cuda/exchange.h"
#include "kernels/cuda/launch.cuh"

namespace dlinspect::cuda {
namespace {

__global__ void pack_kernel(exchange::Buffers buffers, int round) {
  for (int64_t slot = thread_in_grid(); slot < buffers.slots; slot += threads_in_grid()) {
    exchange::pack(buffers, round, slot);
  }
}

}  // namespace

void pack_round(const exchange::Buffers& buffers, int round, void* stream) {
  launch(pack_kernel, blocks_for(buffers.slots), stream, buffers, round);
}

}  // namespace dlinspect::cuda
