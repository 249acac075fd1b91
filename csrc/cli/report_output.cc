#include "csrc/cli/report_output.h"

#include <fmt/format.h>

#include <array>
#include <optional>

#include "csrc/text/numbers.h"
#include "csrc/text/table.h"

namespace dlinspect::cli {
namespace {

// The JSON has them all.
constexpr size_t kMostPrintedFindings = 20;

int64_t layers_in(const diagnose::History& history) {
  int64_t layers = 0;
  for (size_t i = 0; i < history.slots.size(); ++i) {
    layers += i == 0 || history.slots[i].layer != history.slots[i - 1].layer ? 1 : 0;
  }
  return layers;
}

std::string extent_of(const diagnose::History& history) {
  if (history.last_step < history.first_step) return "no steps yet";
  const std::string steps =
      history.first_step == history.last_step
          ? fmt::format("step {}", history.first_step)
          : fmt::format("steps {} to {}", history.first_step, history.last_step);
  return steps + ", " + count_of(layers_in(history), "layer");
}

std::string finding_text(size_t number, const diagnose::Finding& finding) {
  constexpr std::array kStyles = {Style::kRed, Style::kYellow, Style::kDim};
  std::string text =
      fmt::format("{}. {}: {}{}\n   {}\n", number,
                  styled(name_of(finding.severity), kStyles[static_cast<int>(finding.severity)]),
                  styled(finding.kind, Style::kBold),
                  finding.layer ? " at " + styled(printable(*finding.layer), Style::kBold) : "",
                  printable(finding.message));
  for (const std::string& line : finding.evidence) text += "   - " + printable(line) + '\n';
  if (!finding.next_step.empty()) text += "   Next: " + printable(finding.next_step) + '\n';
  return text;
}

}  // namespace

std::string report_text(const diagnose::Report& report) {
  const size_t count = report.findings.size();
  std::string text =
      fmt::format("{}: {}, {}\n", printable(report.run.string()), extent_of(report.history),
                  count == 0 ? "no findings" : count_of(std::ssize(report.findings), "finding"));
  for (size_t i = 0; i < std::min(count, kMostPrintedFindings); ++i) {
    text += '\n' + finding_text(i + 1, report.findings[i]);
  }
  if (count > kMostPrintedFindings) {
    text += fmt::format("\n{} more; --json lists them all\n", count - kMostPrintedFindings);
  }
  if (!report.unchecked.empty()) text += "\nNot checked:\n";
  for (const std::string& line : report.unchecked) text += "   - " + line + '\n';
  for (const std::string& warning : report.warnings) text += '\n' + warning_line(warning);
  return text;
}

Json report_json(const diagnose::Report& report) {
  Json findings = Json::array();
  for (const diagnose::Finding& finding : report.findings) {
    findings.push_back({{"kind", finding.kind},
                        {"severity", name_of(finding.severity)},
                        {"layer", or_null(finding.layer)},
                        {"tensor", or_null(finding.tensor)},
                        {"step", or_null(finding.step)},
                        {"rank", or_null(finding.rank)},
                        {"message", finding.message},
                        {"evidence", finding.evidence},
                        {"next_step", finding.next_step}});
  }
  const diagnose::History& history = report.history;
  const bool has_steps = history.first_step <= history.last_step;
  return {{"run", report.run.string()},
          {"first_step", has_steps ? Json(history.first_step) : Json()},
          {"last_step", has_steps ? Json(history.last_step) : Json()},
          {"layers", layers_in(history)},
          {"findings", findings},
          {"unchecked", report.unchecked},
          {"warnings", report.warnings}};
}

}  // namespace dlinspect::cli
