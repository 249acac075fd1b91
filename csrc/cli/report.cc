// dlinspect report RUN
#include "csrc/diagnose/report.h"

#include <fmt/format.h>

#include <memory>

#include "csrc/cli/progress_bar.h"
#include "csrc/cli/report_output.h"
#include "csrc/cli/report_views.h"
#include "csrc/cli/typed_options.h"

namespace dlinspect::cli {
namespace {

struct ReportOptions {
  std::string run;
  bool json = false;
  ReportViews views;
};

diagnose::Report read_report(const std::string& run) {
  ProgressBar bar;
  return diagnose::make_report(run, [&](int64_t done, int64_t total) { bar.show(done, total); });
}

void run_report(ReportOptions& options) {
  options.views.check_files(options.run);
  const diagnose::Report report = read_report(options.run);
  options.views.make(report);
  if (options.json) {
    print_json(options.views.added_to(report_json(report)));
  } else {
    fmt::print("{}{}", report_text(report), options.views.text());
  }
}

Command describe_report() {
  const auto options = std::make_shared<ReportOptions>();
  return {.name = "report",
          .summary = "Say where and why a training run went wrong",
          .example = "dlinspect report dlinspect_runs --html report.html",
          .options = {path_option("RUN", "PATH",
                                  "A run folder, one of its files, or a log_dir for its newest run",
                                  options->run, true),
                      options->views.html_option(), options->views.config_option(),
                      options->views.recipe_option(), json_option(options->json)},
          .run = [options] { run_report(*options); }};
}

const Registration kReport(describe_report);

}  // namespace
}  // namespace dlinspect::cli
