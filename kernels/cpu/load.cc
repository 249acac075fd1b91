#include "kernels/cpu/load.h"

#include <algorithm>
#include <array>
#include <type_traits>

namespace dlinspect::cpu {
namespace {

template <class Storage>
const Storage* gather_as(const Elements& x, int64_t begin, int64_t count, Storage* buffer) {
  const auto* data = static_cast<const Storage*>(x.data);
  const auto [run_size, stride] = x.layout.axes[0];
  int64_t left_in_run = run_size - begin % run_size;
  if (stride == 1 && count <= left_in_run) return data + x.layout.offset_of(begin);

  for (int64_t done = 0; done < count; left_in_run = run_size) {
    const int64_t take = std::min(left_in_run, count - done);
    const Storage* run = data + x.layout.offset_of(begin + done);
    if (stride == 1) {
      std::copy_n(run, take, buffer + done);
    } else {
      for (int64_t i = 0; i < take; ++i) buffer[done + i] = run[i * stride];
    }
    done += take;
  }
  return buffer;
}

template <class F>
const std::array<float, 256>& byte_values() {
  static const std::array<float, 256> values = [] {
    std::array<float, 256> table{};
    for (int code = 0; code < 256; ++code) table[code] = F::decode(static_cast<uint8_t>(code));
    return table;
  }();
  return values;
}

}  // namespace

const void* gather(const Elements& x, int64_t begin, int64_t count, void* buffer) {
  return visit_format(x.dtype, [&]<class F>(F) -> const void* {
    return gather_as(x, begin, count, static_cast<typename F::Storage*>(buffer));
  });
}

template <class Real>
void decode(const void* data, DType dtype, int64_t stride, int64_t count, Real* out) {
  visit_format(dtype, [&]<class F>(F) {
    using Storage = typename F::Storage;
    const auto* codes = static_cast<const Storage*>(data);
    if constexpr (sizeof(Storage) == 1 && !std::is_same_v<F, Builtin<Storage, float>>) {
      const std::array<float, 256>& values = byte_values<F>();
      for (int64_t i = 0; i < count; ++i) out[i] = values[codes[i * stride]];
    } else if (stride == 1) {
      for (int64_t i = 0; i < count; ++i) out[i] = static_cast<Real>(F::decode(codes[i]));
    } else {
      for (int64_t i = 0; i < count; ++i) out[i] = static_cast<Real>(F::decode(codes[i * stride]));
    }
  });
}

template void decode(const void*, DType, int64_t, int64_t, float*);
template void decode(const void*, DType, int64_t, int64_t, double*);

}  // namespace dlinspect::cpu
