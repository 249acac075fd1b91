#include <gtest/gtest.h>

#include "kernels/cpu/cast.h"
#include "tests/kernels/cast_checks.h"
#include "tests/kernels/host_memory.h"
#include "tests/kernels/simd_targets.h"

#ifdef DLINSPECT_HAS_CUDA_HEADERS
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#endif

namespace dlinspect::testing {
namespace {

class CpuCast : public OnEachTarget {};
DLINSPECT_ON_EACH_TARGET(CpuCast);

std::string check(const CastCase& test, cpu::ParallelFor parallel_for = cpu::run_serially) {
  return check_cast<HostMemory>(
      test, [&](const CastJob& job) { cpu::cast(job, parallel_for); },
      [&](const CastJob& job) { cpu::dequantize(job, parallel_for); });
}

TEST_P(CpuCast, EachRecipeOnAwkwardShapesAndValues) {
  for (const CastSpec spec : cast_specs()) {
    for (const bool hard : {false, true}) {
      EXPECT_EQ(check(cast_case(DType::kFloat32, 133, 151, spec, hard)), "");
      EXPECT_EQ(check(cast_case(DType::kBFloat16, 48, 128, spec, hard)), "");
      EXPECT_EQ(check(cast_case(DType::kFloat32, 3, 1, spec, hard)), "");
    }
    EXPECT_EQ(check(cast_case(DType::kBFloat16, 140, 1100, spec, false), on_threads<3>), "");
    EXPECT_EQ(check({every_code(DType::kFloat16), 256, 256, spec}), "");
  }
}

TEST_P(CpuCast, BothMxRulesOverAllBinades) {
  for (const CastFormat format : {CastFormat::kE4M3, CastFormat::kE5M2}) {
    for (const ScaleRule rule : {ScaleRule::kCeil, ScaleRule::kFloor}) {
      const CastSpec spec{Scaling::kMx, format, rule};
      EXPECT_EQ(check({every_code(DType::kBFloat16), 256, 256, spec}), "");
      EXPECT_EQ(check(cast_case(DType::kBFloat16, 1100, 64, spec, false)), "");
      EXPECT_EQ(check(cast_case(DType::kFloat32, 33, 96, spec, false)), "");
    }
  }
}

#ifdef DLINSPECT_HAS_CUDA_HEADERS

uint8_t nvidias_code(float x, CastFormat format) {
  if (format == CastFormat::kE2M1) return __nv_cvt_float_to_fp4(x, __NV_E2M1, cudaRoundNearest);
  return __nv_cvt_float_to_fp8(x, __NV_SATFINITE,
                               format == CastFormat::kE4M3 ? __NV_E4M3 : __NV_E5M2);
}

// Every value of any of the formats, and every midpoint of two, is a bfloat16.
Tensor around_every_boundary() {
  std::vector<uint32_t> bits;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    for (const int step : {-2, -1, 0, 1, 2}) bits.push_back((high << 16) + step);
  }
  return vector_of(DType::kFloat32, bits);
}

TEST_P(CpuCast, RoundsAsNvidiaDoes) {
  const float one = 1;
  for (const CastFormat format : {CastFormat::kE4M3, CastFormat::kE5M2, CastFormat::kE2M1}) {
    for (const Tensor& x :
         {every_code(DType::kBFloat16), every_code(DType::kFloat16), around_every_boundary()}) {
      const std::vector<double> values = x.values();
      std::vector<uint8_t> codes(values.size());
      CastJob job{
          x.bytes.data(), x.dtype, 1, std::ssize(values), {Scaling::kDelayed, format}, &one};
      job.codes = codes.data();
      cpu::cast(job, cpu::run_serially);
      for (int64_t i = 0; i < job.columns; ++i) {
        const auto value = static_cast<float>(values[i]);
        ASSERT_EQ(load_code(job, 0, i), nvidias_code(value, format)) << value;
        ASSERT_EQ(encode(value, grid_of(format)), nvidias_code(value, format)) << value;
      }
    }
  }
}

TEST_P(CpuCast, FiniteValuesRoundAsNvidiaDoesAlsoWhereTheScaleOverflowsThem) {
  std::vector<uint16_t> finite;
  for (uint32_t i = 0; i < 1 << 16; ++i) {
    const auto bits = static_cast<uint16_t>(i * 40503);  // shuffled, so that neighbours differ
    if ((bits & 0x7F80) != 0x7F80) finite.push_back(bits);
  }
  std::vector<float> wide;
  wide.reserve(finite.size());
  for (const uint16_t bits : finite) wide.push_back(BFloat16::decode(bits));
  for (const CastFormat format : {CastFormat::kE4M3, CastFormat::kE5M2}) {
    for (const float scale : {1.0F, 0.37F, 3e38F}) {
      for (const DType dtype : {DType::kBFloat16, DType::kFloat32}) {
        std::vector<uint8_t> codes(wide.size());
        const void* x = dtype == DType::kFloat32 ? static_cast<void*>(wide.data()) : finite.data();
        CastJob job{x, dtype, 1, std::ssize(wide), {Scaling::kDelayed, format}, &scale};
        job.codes = codes.data();
        cpu::cast(job, cpu::run_serially);
        for (size_t i = 0; i < wide.size(); ++i) {
          ASSERT_EQ(codes[i], nvidias_code(wide[i] * scale, format)) << wide[i] << " " << scale;
        }
      }
    }
  }
}

TEST(Rounding, ToFloat16AndToMxScalesAsNvidiaDoes) {
  const Scaler scaler({.spec = {Scaling::kMx, CastFormat::kE4M3, ScaleRule::kCeil}});
  for (const double wide : around_every_boundary().values()) {
    if (!std::isfinite(wide)) continue;
    for (const auto x : {static_cast<float>(wide), static_cast<float>(wide * (1 + 0x1p-11))}) {
      ASSERT_EQ(narrow(Float16{}, x), __half_raw(__float2half_rn(x)).x) << x;
    }
    const float amax = std::abs(static_cast<float>(wide));
    ASSERT_EQ(scaler.of_block(amax).code,
              __nv_cvt_float_to_e8m0(amax * (1 / 448.0F), __NV_SATFINITE, cudaRoundPosInf))
        << amax;
  }
}

#endif

}  // namespace
}  // namespace dlinspect::testing
