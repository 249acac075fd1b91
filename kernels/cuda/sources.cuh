// How a thread reads its share of a tensor. A source cuts the elements into `tiles` of kTileSize,
// which a thread holds in registers, and a few loose ones at either end.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "kernels/common/tensor_view.h"

namespace dlinspect::cuda {

inline constexpr int kPacketBytes = 16;

// 128-bit loads. With kDense the tensor is one run; otherwise it is runs of whole, aligned packets.
template <class F, bool kDense>
struct PacketSource {
  using Storage = typename F::Storage;
  using Real = typename F::Real;
  static constexpr int kPacketSize = kPacketBytes / sizeof(Storage);
  static constexpr int kPacketsPerTile = sizeof(Storage) == 1 ? 2 : 4;
  static constexpr int kTileSize = kPacketSize * kPacketsPerTile;
  struct Fetched {
    uint4 packets[kPacketsPerTile];
  };

  Elements x;
  int64_t head;  // loose elements before the first aligned packet
  int64_t tiles;

  explicit PacketSource(const Elements& elements)
      : x(elements),
        head(lesser<int64_t>(
            (0 - reinterpret_cast<uintptr_t>(x.data)) % kPacketBytes / sizeof(Storage), x.count)),
        tiles((x.count - head) / kTileSize) {}

  // A tile's packets lie `tiles` packets apart, so each load of a warp is one contiguous stretch.
  [[nodiscard]] __device__ int64_t index_of(int64_t tile, int position) const {
    return head + (tile + position / kPacketSize * tiles) * kPacketSize + position % kPacketSize;
  }

  [[nodiscard]] __device__ const Storage* address_of(int64_t index) const {
    return static_cast<const Storage*>(x.data) + (kDense ? index : x.layout.offset_of(index));
  }

  [[nodiscard]] __device__ Real at(int64_t index) const { return F::decode(*address_of(index)); }

  [[nodiscard]] __device__ Fetched fetch(int64_t tile) const {
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < kPacketsPerTile; ++i) {
      const Storage* address = address_of(index_of(tile, i * kPacketSize));
      fetched.packets[i] = __ldg(reinterpret_cast<const uint4*>(address));
    }
    return fetched;
  }

  static __device__ void decode(const Fetched& fetched, Real (&values)[kTileSize]) {
    Storage codes[kTileSize];
    memcpy(codes, fetched.packets, sizeof(codes));
#pragma unroll
    for (int i = 0; i < kTileSize; ++i) values[i] = F::decode(codes[i]);
  }
};

// Any format and any layout, an element at a time.
struct GatherSource {
  using Real = double;
  static constexpr int kTileSize = 4;
  struct Fetched {
    double values[kTileSize];
  };

  Elements x;
  int64_t head = 0;
  int64_t tiles;

  explicit GatherSource(const Elements& elements) : x(elements), tiles(x.count / kTileSize) {}

  [[nodiscard]] __device__ int64_t index_of(int64_t tile, int position) const {
    return tile + position * tiles;
  }

  [[nodiscard]] __device__ double at(int64_t index) const {
    return load_as_double(x.data, x.dtype, x.layout.offset_of(index));
  }

  [[nodiscard]] __device__ Fetched fetch(int64_t tile) const {
    Fetched fetched;
#pragma unroll
    for (int i = 0; i < kTileSize; ++i) fetched.values[i] = at(index_of(tile, i));
    return fetched;
  }

  static __device__ void decode(const Fetched& fetched, double (&values)[kTileSize]) {
    memcpy(values, fetched.values, sizeof(values));
  }
};

// Whether a strided tensor, such as one of Q, K and V in a fused projection, suits PacketSource.
inline bool is_runs_of_packets(const Elements& x) {
  const int64_t packet_size = kPacketBytes / element_bytes(x.dtype);
  bool suits = reinterpret_cast<uintptr_t>(x.data) % kPacketBytes == 0 &&
               x.layout.axes[0].stride == 1 && x.layout.axes[0].size % packet_size == 0;
  for (int axis = 1; axis < x.layout.rank; ++axis) {
    suits = suits && x.layout.axes[axis].stride % packet_size == 0;
  }
  return suits;
}

}  // namespace dlinspect::cuda
