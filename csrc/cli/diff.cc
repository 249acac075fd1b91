// dlinspect diff A B
#include "csrc/diff/diff.h"

#include <memory>

#include "csrc/cli/output.h"
#include "csrc/cli/typed_options.h"
#include "csrc/diff/presentation.h"
#include "csrc/errors.h"

namespace dlinspect::cli {
namespace {

struct DiffOptions {
  std::string a;
  std::string b;
  diff::Settings settings;
  bool json = false;
};

template <double (*parse)(std::string_view)>
double parse_tolerance(const std::string& typed) {
  const double tolerance = parse(typed);
  if (tolerance < 0) throw InputError("must be 0 or more, found " + typed);
  return tolerance;
}

void run_diff(const DiffOptions& options) {
  const diff::Comparison comparison = diff::compare_runs({options.a, options.b}, options.settings);
  if (options.json) return print_json(diff::as_json(comparison));
  fmt::print("{}", diff::as_text(comparison));
  print_warnings(comparison.warnings);
}

Command describe_diff() {
  const auto options = std::make_shared<DiffOptions>();
  diff::Settings& settings = options->settings;
  return {.name = "diff",
          .summary = "Name the first step, layer and tensor at which two runs part",
          .example =
              "dlinspect diff runs/bf16 runs/fp8 --rtol 5% --stats l2_norm,loss\n"
              "  dlinspect diff before_upgrade after_upgrade --rtol 0",
          .options = {path_option("A", "RUN", "A run folder, or a log_dir for its newest run",
                                  options->a, true),
                      path_option("B", "RUN", "The run to compare it with", options->b, true),
                      parsed("--rtol", "SHARE",
                             "The gap that still counts as equal, as a share of the value or of "
                             "its tensor's scale (0.1%)",
                             settings.rtol, parse_tolerance<parse_share>),
                      parsed("--atol", "NUMBER", "Values this close count as equal too (0)",
                             settings.atol, parse_tolerance<parse_number>),
                      parsed("--tensors", "A,B", "Compare only these, such as output,wgrad",
                             settings.tensors, parse_names),
                      parsed("--stats", "A,B", "Compare only these, such as l2_norm,loss",
                             settings.stats, parse_names),
                      parsed("--rank", "N", "Compare this rank's own rows, not the merged ones",
                             settings.rank, parse_index),
                      json_option(options->json)},
          .run = [options] { run_diff(*options); }};
}

const Registration kDiff(describe_diff);

}  // namespace
}  // namespace dlinspect::cli
