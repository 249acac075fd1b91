// dlinspect check CONFIG
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <memory>

#include "csrc/cli/output.h"
#include "csrc/cli/typed_options.h"
#include "csrc/config/config.h"

namespace dlinspect::cli {
namespace {

struct CheckOptions {
  std::string config;
  Words plugins;
  bool json = false;
};

Words feature_names(const config::Section& section) {
  Words names;
  for (const config::FeatureUse& use : section.features) {
    if (use.name != "LogTensorStats" && use.name != "FlightRecorder") names.push_back(use.name);
  }
  return names;
}

Json to_json(const config::Config& config) {
  Json sections = Json::array();
  for (const config::Section& section : config.sections) {
    Json logs = Json::array();
    for (const config::StatsRule& rule : section.stats) {
      logs.push_back({{"tensor", rule.tensor},
                      {"stats", rule.stat_names()},
                      {"schedule", rule.describe_schedule()}});
    }
    sections.push_back({{"name", section.name},
                        {"layers", section.layers.describe(SIZE_MAX)},
                        {"logs", logs},
                        {"low_precision_features", feature_names(section)}});
  }
  return {{"warnings", config.warnings}, {"sections", sections}};
}

void print_text(const std::string& file, const config::Config& config) {
  for (const config::Section& section : config.sections) {
    fmt::print("{}: {}\n", printable(section.name), section.layers.describe());
    for (const config::StatsRule& rule : section.stats) {
      fmt::print("  {:<10}  {}; {}\n", printable(rule.tensor), fmt::join(rule.stat_names(), ", "),
                 rule.describe_schedule());
    }
    for (const std::string& feature : feature_names(section)) fmt::print("  {}\n", feature);
  }
  print_warnings(config.warnings);
  const int64_t warnings = std::ssize(config.warnings);
  fmt::print("{} is valid{}{}\n", file,
             config.sections.empty() ? ", and does nothing: it has no enabled section" : "",
             warnings == 0 ? "" : ", with " + count_of(warnings, "warning"));
}

void run(const CheckOptions& options) {
  config::Plugins plugins;
  for (const std::string& plugin : options.plugins) {
    const size_t dot = plugin.rfind('.');
    const bool is_base = dot == std::string::npos;
    plugins[is_base ? "base" : plugin.substr(0, dot)].push_back(
        plugin.substr(is_base ? 0 : dot + 1));
  }
  const config::Config config = config::load_config(options.config, plugins);
  if (options.json) {
    print_json(to_json(config));
  } else {
    print_text(options.config, config);
  }
}

Command describe_check() {
  const auto options = std::make_shared<CheckOptions>();
  return {
      .name = "check",
      .summary = "Validate a config and show what it will log",
      .example = "dlinspect check configs/projections.yaml",
      .options = {path_option("CONFIG", "FILE", "A YAML inspection config", options->config, true),
                  {"--plugin",
                   "Accept this plug-in feature, whatever its settings; may be repeated",
                   &options->plugins, false, "NAMESPACE.FEATURE"},
                  json_option(options->json)},
      .run = [options] { run(*options); }};
}

const Registration kCheck(describe_check);

}  // namespace
}  // namespace dlinspect::cli
