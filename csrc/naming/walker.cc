#include "csrc/naming/walker.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace dlinspect::naming {
namespace {

constexpr std::array<std::string_view, 4> kWrapperKeys = {
    "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"};

// These keep the model in `module`, a name that ordinary layers use as well.
constexpr std::array<std::string_view, 4> kModuleWrappers = {
    "DistributedDataParallel", "DataParallel", "Float16Module", "DeepSpeedEngine"};

// Sharing at every level of a tree makes exponentially many paths.
constexpr size_t kMaxAliases = 4096;

}  // namespace

bool LayerNamer::is_wrapper_part(const ModuleFacts& parent, const std::string& key) {
  if (key != "module") return std::ranges::find(kWrapperKeys, key) != kWrapperKeys.end();
  return std::ranges::find_first_of(parent.types, kModuleWrappers) != parent.types.end();
}

LayerNamer::Path LayerNamer::child_path(const Path& path, const ModuleFacts& parent,
                                        const std::string& key, const ModuleFacts& child) {
  if (is_wrapper_part(parent, key))
    return {path.name, path.with_wrappers + "." + key, path.is_root};
  // Megatron numbers layers across pipeline stages, while each stage's list starts at 0.
  const std::string part =
      parent.is_list && child.layer_number ? fmt::to_string(*child.layer_number) : key;
  return {path.name + "." + part, path.with_wrappers + "." + part};
}

LayerNamer::Visit LayerNamer::visit(const Path& path, const ModuleFacts& facts,
                                    const Words& child_keys) {
  const auto [known, is_new] = index_of_.emplace(facts.identity, layers.size());
  if (is_new) {
    Layer& layer = layers.emplace_back();
    const int uses = ++uses_of_name_[path.name];
    layer.renamed = uses > 1;
    layer.name = layer.renamed ? fmt::format("{}#{}", path.name, uses) : path.name;
    layer.type = facts.types.empty() ? "" : plain_type_name(facts.types.front());
    layer.parameters = facts.parameters;
    layer.named = !facts.is_list;
    layer.leaf = child_keys.empty() || child_keys == Words{"parametrizations"};
  }
  Layer& layer = layers[known->second];
  if (layer.aliases.size() >= kMaxAliases) return Visit::kEnough;
  layer.root = layer.root || path.is_root;
  for (const std::string& alias : {path.name, path.with_wrappers}) {
    if (alias != layer.name && aliases_.emplace(known->second, alias).second)
      layer.aliases.push_back(alias);
  }
  return is_new ? Visit::kFirst : Visit::kAgain;
}

Words names_of(const std::vector<Layer>& layers) {
  Words names;
  for (const Layer& layer : layers) {
    if (layer.named) names.push_back(layer.name);
  }
  return names;
}

std::string plain_type_name(std::string name) {
  const bool is_cpp = name.find("::") != std::string::npos || name.ends_with("Impl");
  name.erase(std::min(name.find('<'), name.size()));
  name.erase(0, name.find_last_of(":.") + 1);
  constexpr std::string_view kSuffix = "Impl";
  constexpr std::string_view kPrefix = "FSDP";
  if (is_cpp && name.ends_with(kSuffix)) name.resize(name.size() - kSuffix.size());
  if (name.starts_with(kPrefix) && name != kPrefix) name.erase(0, kPrefix.size());
  return name;
}

}  // namespace dlinspect::naming
