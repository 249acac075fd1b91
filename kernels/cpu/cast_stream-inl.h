// The commonest casts, straight from memory to memory: the amax, and FP8 codes under one scale or
// under MX's. They take only finite values, and say so if they met another, for the general loops
// to start again. Highway includes this file once per SIMD target, hence the toggling guard.
#if defined(DLINSPECT_CAST_STREAM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DLINSPECT_CAST_STREAM_INL_H
#undef DLINSPECT_CAST_STREAM_INL_H
#else
#define DLINSPECT_CAST_STREAM_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

#include "kernels/common/scales.h"
#include "kernels/cpu/cast_rows-inl.h"
#include "kernels/cpu/prefetch.h"

HWY_BEFORE_NAMESPACE();
namespace dlinspect::cpu::HWY_NAMESPACE {

// An MX block. A stream's length is a multiple of it.
inline constexpr int kStreamUnit = 32;

inline bool can_stream(const CastJob& job, const Scaler& scaler) {
  const CastSpec& spec = job.spec;
  if (HWY_TARGET == HWY_SCALAR || spec.hadamard) return false;
  if (!job.casts()) return spec.is_per_tensor();
  if (job.codes == nullptr || spec.is_packed() || spec.stochastic) return false;
  if (spec.is_per_tensor()) return is_usable(scaler.of_tensor().scale);
  return spec.scaling == Scaling::kMx && job.scales != nullptr && spec.block_rows() == 1 &&
         spec.margin == 0;
}

#if HWY_TARGET == HWY_SCALAR

template <class T>
float stream(const CastJob&, const Scaler&, const T*, int, uint8_t*, uint8_t*) {
  return NAN;
}

#else

using HalvesTag = hn::Repartition<uint16_t, RowTag>;
using Halves = hn::Vec<HalvesTag>;

HWY_INLINE RowInts load_bits(const float* x) { return bits_of(hn::LoadU(RowTag(), x)); }
HWY_INLINE Halves halves_of(RowInts bits) { return hn::BitCast(HalvesTag(), bits); }
HWY_INLINE RowInts without_sign(RowInts bits) { return hn::And(bits, ints(0x7FFFFFFF)); }
HWY_INLINE Halves without_sign(Halves bits) { return hn::And(bits, hn::Set(HalvesTag(), 0x7FFF)); }

// Reads two vectors' worth of elements: the magnitudes that will give a result's even halves, and
// those for its odd ones. Returns the signs, in the top bit of those halves.
HWY_INLINE Halves load_magnitudes(const float* x, RowInts& even, RowInts& odd) {
  const RowInts first = load_bits(x);
  const RowInts second = load_bits(x + row_lanes());
  even = without_sign(first);
  odd = without_sign(second);
  return hn::OddEven(halves_of(second), halves_of(hn::ShiftRight<16>(first)));
}

HWY_INLINE Halves load_magnitudes(const uint16_t* bfloat16s, RowInts& even, RowInts& odd) {
  const Halves values = hn::LoadU(HalvesTag(), bfloat16s);
  const RowInts both = hn::BitCast(IntTag(), without_sign(values));
  even = hn::ShiftLeft<16>(both);
  odd = hn::And(both, ints(0xFFFF0000));
  return values;
}

// Stores the low byte of each half, in the order of the elements that `load_magnitudes` read.
template <class T>
HWY_INLINE void store_pair(Halves code, uint8_t* codes) {
  const hn::Rebind<uint8_t, HalvesTag> bytes;
  if constexpr (sizeof(T) == 2) {
    hn::StoreU(hn::DemoteTo(bytes, hn::BitCast(hn::RebindToSigned<HalvesTag>(), code)), bytes,
               codes);
  } else {
    // Each 128 bits put four codes of the first vector in their lane 0, and of the second in
    // lane 1.
    const hn::Repartition<uint8_t, RowTag> wide;
    HWY_ALIGN static constexpr uint8_t kPicks[16] = {0, 4, 8, 12, 2, 6, 10, 14};
    HWY_ALIGN static constexpr int32_t kLanesByWidth[3][kRowUnit] = {
        {0, 1}, {0, 4, 1, 5}, {0, 4, 8, 12, 1, 5, 9, 13}};
    const auto picked = hn::TableLookupBytes(hn::BitCast(wide, code), hn::LoadDup128(wide, kPicks));
    const RowInts ordered =
        hn::TableLookupLanes(hn::BitCast(IntTag(), picked),
                             hn::SetTableIndices(IntTag(), kLanesByWidth[row_lanes() / 8]));
    hn::StoreU(hn::LowerHalf(bytes, hn::BitCast(wide, ordered)), bytes, codes);
  }
}

// Encodes two vectors. See Note [Rounding by addition]: here the addend also has its exponent in
// its low bits, so the sum's low half is the code but for a bias, and the rest is done on halves.
// Returns the bits of each lane's larger magnitude.
template <int kMantissaBits, class T>
HWY_INLINE RowInts encode_pair(const T* x, RowFloats scale, RowInts spread, const Grid& grid,
                               uint8_t* codes) {
  const uint32_t lowest = bit_cast<uint32_t>(grid.smallest_normal) >> 23;
  const auto sum_of = [&](RowInts magnitude) HWY_ATTR {
    const RowFloats scaled = hn::Mul(floats_of(magnitude), scale);
    const RowInts exponent = hn::Max(hn::ShiftRight<23>(bits_of(scaled)), ints(lowest));
    const RowInts addend = hn::Mul(exponent, spread);
    const RowFloats to_last_bits = hn::Set(RowTag(), 1.0F / (1 << (23 - kMantissaBits)));
    return bits_of(hn::MulAdd(scaled, to_last_bits, floats_of(addend)));
  };
  const HalvesTag halves;
  RowInts even, odd;
  const Halves signs = load_magnitudes(x, even, odd);
  const Halves biased =
      hn::OddEven(halves_of(hn::ShiftLeft<16>(sum_of(odd))), halves_of(sum_of(even)));
  // A product that overflows has a NaN for its sum, and any NaN's low half saturates too.
  const Halves magnitude = hn::Min(hn::Sub(biased, hn::Set(halves, lowest << kMantissaBits)),
                                   hn::Set(halves, kMantissaBits == 3 ? 0x7E : 0x7B));
  store_pair<T>(hn::OrAnd(magnitude, hn::ShiftRight<8>(signs), hn::Set(halves, 0x80)), codes);
  return hn::Max(even, odd);
}

// The bits of each lane's largest magnitude in a unit. Those of NaN are above all others.
template <class T>
HWY_INLINE RowInts largest_in_unit(const T* x) {
  prefetch_ahead(x, kStreamUnit * sizeof(T));
  RowInts largest = hn::Zero(IntTag());
  if constexpr (sizeof(T) == 2) {
    Halves pairs = hn::Zero(HalvesTag());
    for (int i = 0; i < kStreamUnit; i += 2 * row_lanes()) {
      pairs = hn::Max(pairs, without_sign(hn::LoadU(HalvesTag(), x + i)));
    }
    const RowInts both = hn::BitCast(IntTag(), pairs);
    largest = hn::Max(hn::And(both, ints(0xFFFF0000)), hn::ShiftLeft<16>(both));
  } else {
    for (int i = 0; i < kStreamUnit; i += row_lanes()) {
      largest = hn::Max(largest, without_sign(load_bits(x + i)));
    }
  }
  return largest;
}

// The vector form of Scaler's rule for a finite amax.
HWY_INLINE RowInts mx_exponents(RowInts amax, const Grid& grid, ScaleRule rule) {
  if (rule == ScaleRule::kFloor) {
    const RowInts offset = ints((bit_cast<uint32_t>(grid.max) >> 23) - 127);
    return hn::Max(hn::Sub(hn::ShiftRight<23>(amax), offset), hn::Zero(IntTag()));
  }
  const RowInts bits = bits_of(hn::Mul(floats_of(amax), hn::Set(RowTag(), 1 / grid.max)));
  return hn::IfThenElseZero(hn::Gt(bits, ints(0x400000)),
                            hn::ShiftRight<23>(hn::Add(bits, ints(0x7FFFFF))));
}

template <int kMantissaBits, class T>
HWY_INLINE RowInts stream_codes(const CastJob& job, const Scaler& scaler, const T* x, int count,
                                uint8_t* HWY_RESTRICT codes, uint8_t* HWY_RESTRICT scales) {
  const Grid grid = grid_of(kMantissaBits == 3 ? CastFormat::kE4M3 : CastFormat::kE5M2);
  RowInts largest = hn::Zero(IntTag());
  // Told the constant, GCC would trade one product for two shifts and a sum.
  const volatile uint32_t to_both_places = 1 << 23 | 1 << kMantissaBits;
  const RowInts spread = ints(to_both_places);
  const auto encode_unit = [&](int at, RowFloats scale) HWY_ATTR {
    RowInts of_unit = encode_pair<kMantissaBits>(x + at, scale, spread, grid, codes + at);
    HWY_UNROLL(4)
    for (int i = 2 * row_lanes(); i < kStreamUnit; i += 2 * row_lanes()) {
      of_unit = hn::Max(
          of_unit, encode_pair<kMantissaBits>(x + at + i, scale, spread, grid, codes + at + i));
    }
    return of_unit;
  };
  if (job.spec.is_per_tensor()) {
    const RowFloats scale = hn::Set(RowTag(), scaler.of_tensor().scale);
    for (int at = 0; at < count; at += kStreamUnit) {
      prefetch_ahead(x + at, kStreamUnit * sizeof(T));
      largest = hn::Max(largest, encode_unit(at, scale));
    }
    return largest;
  }
  // A vector's worth of blocks at a time, so that one pass of the rule serves them all.
  const ScaleRule rule = job.spec.rule;
  for (int first = 0; first < count; first += row_lanes() * kStreamUnit) {
    const int blocks = lesser(row_lanes(), (count - first) / kStreamUnit);
    HWY_ALIGN int32_t amaxes[kRowUnit] = {};
    HWY_ALIGN int32_t exponents[kRowUnit];
    HWY_ALIGN float multipliers[kRowUnit];
    for (int block = 0; block < blocks; ++block) {
      amaxes[block] =
          hn::GetLane(hn::MaxOfLanes(IntTag(), largest_in_unit(x + first + block * kStreamUnit)));
    }
    const RowInts amax = hn::Load(IntTag(), amaxes);
    const RowInts biased = mx_exponents(amax, grid, rule);
    largest = hn::Max(largest, amax);
    hn::Store(biased, IntTag(), exponents);
    hn::Store(floats_of(hn::ShiftLeft<23>(hn::Sub(ints(254), biased))), RowTag(), multipliers);
    for (int block = 0; block < blocks; ++block) {
      scales[first / kStreamUnit + block] = static_cast<uint8_t>(exponents[block]);
      encode_unit(first + block * kStreamUnit, hn::Set(RowTag(), multipliers[block]));
    }
  }
  return largest;
}

// Returns the amax. Unless that is finite, what was written is void. `T` is float or bfloat16 bits.
template <class T>
HWY_NOINLINE float stream(const CastJob& job, const Scaler& scaler, const T* x, int count,
                          uint8_t* codes, uint8_t* scales) {
  RowInts largest = hn::Zero(IntTag());
  if (codes == nullptr) {
    for (int at = 0; at < count; at += kStreamUnit)
      largest = hn::Max(largest, largest_in_unit(x + at));
  } else if (job.spec.format == CastFormat::kE4M3) {
    largest = stream_codes<3>(job, scaler, x, count, codes, scales);
  } else {
    largest = stream_codes<2>(job, scaler, x, count, codes, scales);
  }
  return bit_cast<float>(hn::GetLane(hn::MaxOfLanes(IntTag(), largest)));
}

#endif

}  // namespace dlinspect::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
