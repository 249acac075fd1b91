// dlinspect info
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <memory>

#include "csrc/cli/build_facts.h"
#include "csrc/cli/output.h"
#include "csrc/cli/typed_options.h"
#include "csrc/text/table.h"
#include "csrc/version.h"
#include "kernels/cpu/observe.h"

namespace dlinspect::cli {
namespace {

bool was_built(std::string_view version) { return !version.empty(); }

Json to_json(const BuildFacts& build) {
  Json libraries = Json::object();
  for (const auto& [name, version] : build.libraries) libraries[name] = version;
  return {{"version", kVersion},
          {"torch", text_or_null(build.torch)},
          {"python", text_or_null(build.python)},
          {"simd_target", cpu::simd_target()},
          {"cuda", text_or_null(build.cuda)},
          {"cuda_architectures",
           Words(build.cuda_architectures.begin(), build.cuda_architectures.end())},
          {"compiler", build.compiler},
          {"libraries", libraries}};
}

void print_text(const BuildFacts& build) {
  Table table("ll");
  table.add_row({"dlinspect", kVersion});
  table.add_row({"PyTorch", was_built(build.torch)
                                ? fmt::format("built for {}, Python {}", build.torch, build.python)
                                : "none: this is the command alone"});
  table.add_row({"SIMD target", cpu::simd_target()});
  table.add_row({"CUDA", was_built(build.cuda)
                             ? fmt::format("built with {} for {}", build.cuda,
                                           fmt::join(build.cuda_architectures, ", "))
                             : "not built"});
  table.add_row({"compiler", build.compiler});
  for (const auto& [name, version] : build.libraries) table.add_row({name, version});
  fmt::print("{}", table.render());
}

Command describe_info() {
  const auto json = std::make_shared<bool>(false);
  return {.name = "info",
          .summary = "Show versions, the SIMD target in use and CUDA support",
          .example = "dlinspect info --json",
          .options = {json_option(*json)},
          .run = [json] { *json ? print_json(to_json(kBuildFacts)) : print_text(kBuildFacts); }};
}

const Registration kInfo(describe_info);

}  // namespace
}  // namespace dlinspect::cli
