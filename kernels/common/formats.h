// The element types that kernels read. Each format names its storage and decodes it to `Real`: the
// narrower of float and double that holds its values.
#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace dlinspect {

enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat64,
  kE4M3,
  kE5M2,
  kE4M3Fnuz,
  kE5M2Fnuz,
  kE8M0,
  kInt8,
  kUInt8,
  kInt16,
  kUInt16,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
};

namespace detail {

inline constexpr uint32_t kFloatInfinityBits = 0x7F800000;
inline constexpr uint32_t kFloatNanBits = 0x7FC00000;

// Decodes sign, exponent and mantissa as a finite number; callers deal with the special codes.
template <int kExponentBits, int kMantissaBits, int kBias>
DLINSPECT_HD float decode_finite(uint32_t code) {
  constexpr int kSignBit = kExponentBits + kMantissaBits;
  const uint32_t magnitude = code & ((1U << kSignBit) - 1);
  const auto subnormal_unit = bit_cast<float>(uint32_t{128 - kBias - kMantissaBits} << 23);
  const uint32_t bits = magnitude < (1U << kMantissaBits)
                            ? bit_cast<uint32_t>(static_cast<float>(magnitude) * subnormal_unit)
                            : (magnitude << (23 - kMantissaBits)) + (uint32_t{127 - kBias} << 23);
  return bit_cast<float>(bits | ((code >> kSignBit) << 31));
}

}  // namespace detail

template <class S, class R>
struct Format {
  using Storage = S;
  using Real = R;
};

template <class S, class R>
struct Builtin : Format<S, R> {
  static DLINSPECT_HD R decode(S value) { return static_cast<R>(value); }
};

using Float32 = Builtin<float, float>;
using Float64 = Builtin<double, double>;

struct BFloat16 : Format<uint16_t, float> {
  static DLINSPECT_HD float decode(uint16_t code) { return bit_cast<float>(uint32_t{code} << 16); }
};

struct Float16 : Format<uint16_t, float> {
  static DLINSPECT_HD float decode(uint16_t code) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(code));
#else
    const uint32_t bits = code;
    if ((bits & 0x7C00U) != 0x7C00U) return detail::decode_finite<5, 10, 15>(bits);
    return bit_cast<float>(((bits & 0x8000U) << 16) | detail::kFloatInfinityBits |
                           ((bits & 0x3FFU) << 13));
#endif
  }
};

struct E4M3 : Format<uint8_t, float> {
  static DLINSPECT_HD float decode(uint8_t code) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    return Float16::decode(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3).x);
#else
    return (code & 0x7F) == 0x7F ? bit_cast<float>(detail::kFloatNanBits)
                                 : detail::decode_finite<4, 3, 7>(code);
#endif
  }
};

// E5M2 is the upper byte of a float16.
struct E5M2 : Format<uint8_t, float> {
  static DLINSPECT_HD float decode(uint8_t code) {
    return Float16::decode(static_cast<uint16_t>(code << 8));
  }
};

// AMD's FP8 types have no infinity, and spend the code of -0 on NaN.
template <int kExponentBits, int kMantissaBits>
struct Fnuz : Format<uint8_t, float> {
  static DLINSPECT_HD float decode(uint8_t code) {
    constexpr int kBias = 1 << (kExponentBits - 1);
    return code == 0x80 ? bit_cast<float>(detail::kFloatNanBits)
                        : detail::decode_finite<kExponentBits, kMantissaBits, kBias>(code);
  }
};

struct E8M0 : Format<uint8_t, float> {
  static DLINSPECT_HD float decode(uint8_t code) {
    if (code == 0xFF) return bit_cast<float>(detail::kFloatNanBits);
    return bit_cast<float>(code == 0 ? uint32_t{1} << 22 : uint32_t{code} << 23);
  }
};

// Calls `visitor` with a value of the format that `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
DLINSPECT_HD auto visit_format(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::kFloat32: return visitor(Float32{});
    case DType::kBFloat16: return visitor(BFloat16{});
    case DType::kFloat16: return visitor(Float16{});
    case DType::kFloat64: return visitor(Float64{});
    case DType::kE4M3: return visitor(E4M3{});
    case DType::kE5M2: return visitor(E5M2{});
    case DType::kE4M3Fnuz: return visitor(Fnuz<4, 3>{});
    case DType::kE5M2Fnuz: return visitor(Fnuz<5, 2>{});
    case DType::kE8M0: return visitor(E8M0{});
    case DType::kInt8: return visitor(Builtin<int8_t, float>{});
    case DType::kUInt8: return visitor(Builtin<uint8_t, float>{});
    case DType::kInt16: return visitor(Builtin<int16_t, float>{});
    case DType::kUInt16: return visitor(Builtin<uint16_t, float>{});
    case DType::kInt32: return visitor(Builtin<int32_t, double>{});
    case DType::kUInt32: return visitor(Builtin<uint32_t, double>{});
    case DType::kInt64: return visitor(Builtin<int64_t, double>{});
    case DType::kUInt64: break;
  }
  return visitor(Builtin<uint64_t, double>{});
}

inline int64_t element_bytes(DType dtype) {
  return visit_format(dtype, []<class F>(F) -> int64_t { return sizeof(typename F::Storage); });
}

inline bool decodes_to_float(DType dtype) {
  return visit_format(dtype, []<class F>(F) { return sizeof(typename F::Real) == sizeof(float); });
}

DLINSPECT_HD double load_as_double(const void* data, DType dtype, int64_t offset) {
  return visit_format(dtype, [=](auto format) -> double {
    using F = decltype(format);
    return F::decode(static_cast<const typename F::Storage*>(data)[offset]);
  });
}

}  // namespace dlinspect
