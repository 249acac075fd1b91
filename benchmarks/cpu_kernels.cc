// The CPU kernels alone, on one thread and on each SIMD target: what each kind of work costs when
// the data is in cache, as a layer's fresh output is. For tuning; the targets are in the .py files.
#include <benchmark/benchmark.h>
#include <hwy/targets.h>

#include "kernels/cpu/observe.h"
#include "tests/kernels/cases.h"

namespace dlinspect::testing {
namespace {

constexpr int64_t kRows = 512;
constexpr int64_t kColumns = 512;

void observe(benchmark::State& timer, int64_t target, DType dtype, const StateSpec& spec) {
  hwy::SetSupportedTargetsForTest(target);
  const Tensor x{
      dtype, normal_tensor(dtype, kRows * kColumns).bytes, {kRows, kColumns}, {kColumns, 1}};
  std::vector<int64_t> state = new_state(spec);
  cpu::observe(x.view(), state.data(), spec.shape(), cpu::run_serially);
  if (const std::string wrong = differences(state, spec, x); !wrong.empty()) {
    timer.SkipWithError(wrong.c_str());
  }
  while (timer.KeepRunning()) cpu::observe(x.view(), state.data(), spec.shape(), cpu::run_serially);
  timer.SetItemsProcessed(timer.iterations() * kRows * kColumns);
}

void register_benchmarks() {
  constexpr Needs kExtremes = kNeedCount | kNeedExtremes;
  const std::vector<std::pair<std::string, StateSpec>> kinds = {
      {"extremes", {kExtremes}},
      {"six_statistics", {kExtremes | kNeedMoments}},
      {"all_scalars", {kExtremes | kNeedMoments | kNeedSmallValues}},
      {"histogram", {kExtremes | kNeedHistogram}},
      {"block_range", {kNeedCount | need_block(0), 1, {{32, 1, 0}}}}};
  const std::vector<std::pair<std::string, DType>> dtypes = {
      {"float32", DType::kFloat32}, {"bfloat16", DType::kBFloat16}, {"float64", DType::kFloat64}};
  const std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  for (const int64_t target : targets) {
    for (const auto& [dtype_name, dtype] : dtypes) {
      for (const auto& [kind, spec] : kinds) {
        if (target != targets.front() && kind != "six_statistics") continue;
        std::string name = hwy::TargetName(target);
        name.append("/").append(dtype_name).append("/").append(kind);
        benchmark::RegisterBenchmark(name.c_str(), observe, target, dtype, spec)->MinTime(0.1);
      }
    }
  }
}

}  // namespace
}  // namespace dlinspect::testing

int main(int argc, char** argv) {
  dlinspect::testing::register_benchmarks();
  benchmark::Initialize(&argc, argv);
  benchmark::RunSpecifiedBenchmarks();
}
