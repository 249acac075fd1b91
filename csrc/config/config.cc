#include "csrc/config/config.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "csrc/config/default_yaml.h"
#include "csrc/config/features.h"
#include "csrc/config/yaml.h"

namespace dlinspect::config {
namespace {

constexpr std::string_view kEngine = "transformer_engine";
constexpr std::string_view kNoPlugins = "plug-in features are not supported";

bool contains(const Words& words, std::string_view word) {
  return std::ranges::find(words, word) != words.end();
}

bool is_enabled(const Node& node, std::string_view content) {
  node.require_map(content);
  if (const Node* enabled = node.find("enabled")) return enabled->as_bool();
  for (const Node& child : node.children) {
    if (edit_distance(child.key, "enabled") <= 2) {
      child.fail(fmt::format(R"(unknown key {}; did you mean "enabled"?)", quote(child.key)));
    }
  }
  node.fail(R"("enabled" is missing; add enabled: true)");
}

// Returns whether the feature is enabled.
bool add_feature(const Node& feature, Namespace space, Section& section, Words& warnings) {
  const Words names = feature_names(space);
  if (!contains(names, feature.key)) {
    feature.fail(fmt::format("unknown feature {} ({}); {}", quote(feature.key), kNoPlugins,
                             suggest(feature.key, names)));
  }
  if (!is_enabled(feature, "the feature's settings")) return false;
  parse_feature(feature, space, section, warnings);
  return true;
}

[[noreturn]] void reject_section_key(const Node& child, const Words& known) {
  if (contains(feature_names(Namespace::kTransformerEngine), child.key)) {
    child.fail(fmt::format("{} belongs under {}; move it there", quote(child.key), quote(kEngine)));
  }
  if (contains(selector_keys(), child.key)) {
    child.fail(fmt::format(R"({} belongs under "layers"; indent it)", quote(child.key)));
  }
  child.fail(fmt::format("unknown key, feature or namespace {}{}; {}", quote(child.key),
                         child.is_map() ? fmt::format(" ({})", kNoPlugins) : "",
                         suggest(child.key, known)));
}

Section parse_section(const Node& node, Words& warnings) {
  const Words base_features = feature_names(Namespace::kBase);
  Words known = {"enabled", "layers", std::string(kEngine), "base", "layer_name_regex_pattern"};
  known.insert(known.end(), base_features.begin(), base_features.end());
  for (const Node& child : node.children) {
    if (!contains(known, child.key)) reject_section_key(child, known);
  }

  Section section;
  section.name = node.key;
  section.layers = parse_selector(node, warnings);
  bool does_something = false;
  for (const Node& child : node.children) {
    if (contains(base_features, child.key)) {
      does_something |= add_feature(child, Namespace::kBase, section, warnings);
    } else if (child.key == kEngine || child.key == "base") {
      child.require_map("features");
      const auto space = child.key == kEngine ? Namespace::kTransformerEngine : Namespace::kBase;
      for (const Node& feature : child.children) {
        does_something |= add_feature(feature, space, section, warnings);
      }
    }
  }
  if (!does_something) warnings.push_back(node.locate("has no enabled feature, so does nothing"));
  return section;
}

}  // namespace

Config parse_config(const Node& root) {
  Config config;
  if (root.is_null()) return config;
  root.require_map("named sections");
  if (const Node* enabled = root.find("enabled"); enabled != nullptr && !enabled->is_map()) {
    enabled->fail(
        "stands at the top level; put these settings under a section name of your choice");
  }
  for (const Node& node : root.children) {
    if (is_enabled(node, R"("enabled", "layers" and features)")) {
      config.sections.push_back(parse_section(node, config.warnings));
    }
  }
  // An inherited setting is parsed once for each of its targets.
  std::set<std::string> seen;
  std::erase_if(config.warnings,
                [&](const std::string& text) { return !seen.insert(text).second; });
  return config;
}

Config load_config(const std::filesystem::path& file) { return parse_config(read_yaml(file)); }

Config default_config() { return parse_config(parse_yaml(kDefaultYaml, "the default config")); }

}  // namespace dlinspect::config
