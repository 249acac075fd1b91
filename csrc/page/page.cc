#include "csrc/page/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "csrc/advice/presentation.h"
#include "csrc/page/assets.h"
#include "csrc/page/page_data.h"
#include "csrc/precision/cast_names.h"
#include "csrc/text/html.h"
#include "csrc/text/numbers.h"

namespace dlinspect::page {
namespace {

using diagnose::Finding;
using diagnose::Severity;
using html::element;
using html::text_element;

// So that the heat map begins on the first screen.
constexpr size_t kFindingsInView = 3;

std::string hint(std::string_view text) { return text_element("p", {{"class", "hint"}}, text); }

std::string section(std::string_view id, std::string_view title, const std::string& body_html) {
  return element("section", {{"id", id}}, text_element("h2", {}, title) + body_html) + '\n';
}

std::string folded(std::string_view summary, const std::string& body_html) {
  return element("details", {}, text_element("summary", {}, summary) + body_html);
}

std::string bullets(const Words& lines) {
  std::string items;
  for (const std::string& line : lines) items += text_element("li", {}, line);
  return lines.empty() ? "" : element("ul", {}, items);
}

std::string header(const diagnose::Report& report) {
  const diagnose::History& history = report.history;
  std::string counts;
  for (const Severity severity : {Severity::kError, Severity::kWarning, Severity::kNote}) {
    const int64_t count = std::ranges::count(report.findings, severity, &Finding::severity);
    if (count == 0) continue;
    counts += text_element("span", {{"class", fmt::format("badge {}", name_of(severity))}},
                           count_of(count, name_of(severity)));
  }
  const std::string steps = history.last_step < history.first_step
                                ? "no steps yet"
                                : fmt::format("steps {} to {}", format_count(history.first_step),
                                              format_count(history.last_step));
  return element("header", {},
                 text_element("h1", {}, "dlinspect report") + counts +
                     hint(fmt::format("{} · {}", report.run.filename().string(), steps)));
}

std::string finding_card(const Finding& finding, size_t index) {
  const std::string_view severity = name_of(finding.severity);
  std::string head = text_element("span", {{"class", "number"}}, fmt::to_string(index + 1)) +
                     text_element("b", {}, fmt::format("{}: {}", severity, finding.kind));
  if (finding.layer) head += text_element("code", {}, *finding.layer);
  if (finding.tensor) head += text_element("span", {}, *finding.tensor);
  if (finding.step) head += text_element("span", {}, "step " + format_count(*finding.step));
  if (finding.rank) head += text_element("span", {}, fmt::format("rank {}", *finding.rank));
  std::string body = text_element("p", {}, finding.message) + bullets(finding.evidence);
  if (!finding.next_step.empty()) {
    body += element("p", {}, "<b>Next:</b> " + html::escape(finding.next_step));
  }
  return element(
             "details",
             {{"class", fmt::format("finding {}", severity)}, {"open", index == 0 ? "open" : ""}},
             element("summary", {}, head) + body) +
         '\n';
}

std::string findings_part(const diagnose::Report& report) {
  std::string shown;
  std::string rest;
  for (size_t i = 0; i < report.findings.size(); ++i) {
    (i < kFindingsInView ? shown : rest) += finding_card(report.findings[i], i);
  }
  if (report.findings.empty()) shown = text_element("p", {{"class", "healthy"}}, "No findings.");
  if (!rest.empty()) {
    shown += folded(count_of(std::ssize(report.findings) - kFindingsInView, "more finding"), rest);
  }
  if (!report.unchecked.empty()) {
    shown += folded(count_of(std::ssize(report.unchecked), "check") + " left out",
                    bullets(report.unchecked));
  }
  for (const std::string& warning : report.warnings) shown += hint("Warning: " + warning);
  return element("section", {{"id", "findings"}, {"aria-label", "Findings"}}, shown) + '\n';
}

constexpr std::string_view kExplorer = R"(<section id="explorer">
<div id="overview">
  <nav>
    <span id="tensors" role="group" aria-label="Tensor"></span>
    <select id="measure" aria-label="Statistic"></select>
    <select id="colouring" aria-label="Colours">
      <option value="relative">vs. usual</option>
      <option value="absolute">absolute</option>
    </select>
    <input id="filter" type="search" placeholder="Filter layers" aria-label="Filter layers">
    <button id="reset" hidden>Zoom out</button>
  </nav>
  <div id="loss"></div>
  <div id="map" tabindex="0" aria-label="Layers by step; the arrow keys choose a layer"></div>
  <div id="legend"></div>
</div>
<aside id="layer"></aside>
</section>
<noscript>The heat map and the curves need JavaScript.</noscript>
)";

std::string phase_row(const Words& cells, const record::PhaseSeconds& seconds, double longest) {
  std::string row;
  for (const std::string& cell : cells) row += text_element("td", {}, cell);
  std::string bars;
  for (size_t phase = 0; phase < seconds.size(); ++phase) {
    if (!(seconds[phase] > 0)) continue;
    const std::string_view name = record::kPhaseNames[phase];
    bars += element("i",
                    {{"class", name},
                     {"style", fmt::format("width:{:.2f}%", 100 * seconds[phase] / longest)},
                     {"title", fmt::format("{}: {}", name, format_seconds(seconds[phase]))}},
                    "");
  }
  row +=
      text_element("td", {}, format_seconds(std::accumulate(seconds.begin(), seconds.end(), 0.0)));
  return element("tr", {}, row + element("td", {{"class", "phases"}}, bars));
}

std::string ranks_part(const std::vector<diagnose::StepTiming>& timings) {
  if (timings.empty()) return "";
  const auto& [step, timing] =
      *std::ranges::max_element(timings, {}, &diagnose::StepTiming::worst_slowdown);
  const auto total = [](const auto& s) { return std::accumulate(s.begin(), s.end(), 0.0); };
  double longest = total(timing.median_phase_s);
  for (const auto& rank : timing.slowest) longest = std::max(longest, total(rank.phase_s));

  std::string keys;
  for (const std::string_view phase : record::kPhaseNames) {
    keys += element("span", {{"class", "key"}}, element("i", {{"class", phase}}, "").append(phase));
  }
  std::string rows = "<tr><th>rank<th>node<th>slower by<th>own time" + element("th", {}, keys);
  rows += phase_row({"median", "", ""}, timing.median_phase_s, longest);
  for (const record::RankTiming& rank : timing.slowest) {
    rows += phase_row({fmt::to_string(rank.rank), rank.node, format_percent(rank.slowdown)},
                      rank.phase_s, longest);
  }
  const std::string worst = hint(fmt::format("The slowest of {} in the worst report, at step {}",
                                             count_of(timing.ranks, "rank"), format_count(step))) +
                            element("table", {}, rows);
  return section("ranks", "Ranks",
                 element("div", {{"class", "halves"}},
                         R"(<div><div id="rank-map"></div><div id="rank-legend"></div></div>)" +
                             element("div", {}, worst)));
}

std::string advice_table(const advice::Advice& advice) {
  std::string head = "<th>layer";
  for (const advice::RecipeAdvice& recipe : advice.recipes) {
    head += element("th", {},
                    text_element("b", {}, precision::name_of(recipe.recipe)) +
                        fmt::format("<br>{} of {} safe", recipe.count(advice::Safety::kSafe),
                                    3 * recipe.layers.size()));
  }
  std::string rows;
  for (size_t layer = 0; layer < advice.layers.size(); ++layer) {
    std::string cells = text_element("td", {}, advice.layers[layer]);
    for (const advice::RecipeAdvice& recipe : advice.recipes) {
      cells += "<td>";
      for (size_t gemm = 0; gemm < config::kGemmNames.size(); ++gemm) {
        const auto& [safety, reason] = recipe.layers[layer][gemm];
        cells += text_element("span", {{"class", name_of(safety)}, {"title", reason}},
                              config::kGemmNames[gemm]);
      }
    }
    rows += element("tr", {}, cells) + '\n';
  }
  return element("div", {{"class", "scrolls"}},
                 element("table", {}, element("thead", {}, element("tr", {}, head)) + rows));
}

std::string advice_part(const std::optional<advice::Advice>& advice) {
  constexpr std::string_view kTitle = "Precision advice";
  if (!advice) {
    return section("advice", kTitle,
                   hint(fmt::format("To learn which GEMMs are safe in FP8 or FP4, {}.",
                                    advice::kHowToGather)));
  }
  std::string body = text_element("p", {}, describe_choice(*advice)) +
                     hint(advice::describe_limits() + " Point at a risky GEMM for the reason.");
  for (const std::string& note : advice->notes) body += hint(note);
  body += advice_table(*advice);
  for (const advice::RecipeAdvice& recipe : advice->recipes) {
    const std::string title = fmt::format("Config for {}", precision::name_of(recipe.recipe));
    body += element(
        "details", {{"open", &recipe == &advice->choice() ? "open" : ""}},
        text_element("summary", {}, title) + text_element("pre", {}, as_config(*advice, recipe)));
  }
  return section("advice", kTitle, body);
}

}  // namespace

std::string report_page(const diagnose::Report& report,
                        const std::optional<advice::Advice>& advice) {
  const diagnose::History& history = report.history;
  std::string body = header(report) + findings_part(report);
  if (!history.slots.empty()) body += kExplorer;
  if (!history.scalars.empty() || !history.loss_scale.empty()) {
    body += section("scalars", "Scalars", R"(<div class="plots"></div>)");
  }
  body += ranks_part(history.timings);
  if (!history.slots.empty()) body += advice_part(advice);
  body += R"(<div id="tip" hidden></div>)" +
          element("script", {{"id", "data"}, {"type", "application/json"}}, page_data(report));
  return html::page("dlinspect: " + report.run.filename().string(), body, kStyle, kScript);
}

}  // namespace dlinspect::page
