// Names the modules of any tree: Python's nn.Module, torch::jit::Module or torch::nn::Module.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "csrc/naming/layer.h"

namespace dlinspect::naming {

template <class Module>
using NamedModules = std::vector<std::pair<std::string, Module>>;

// What the walker needs to know of a module.
struct ModuleFacts {
  const void* identity = nullptr;
  Words types;  // its class, then its bases as far as they are known
  Words parameters;
  bool is_list = false;
  std::optional<std::string> debug_name;
  std::optional<int64_t> layer_number;
};

template <class Tree>
concept ModuleTree = requires(const typename Tree::Module& module) {
  { Tree::facts(module) } -> std::same_as<ModuleFacts>;
  { Tree::children(module) } -> std::same_as<NamedModules<typename Tree::Module>>;
};

// The part of the walk that is the same for every kind of tree.
class LayerNamer {
 public:
  struct Path {
    std::string name;
    std::string with_wrappers;
    bool is_root = false;
  };

  // Whether `key` leads from a wrapper (DDP, torch.compile and the like) to the module it wraps.
  static bool is_wrapper_part(const ModuleFacts& parent, const std::string& key);
  static Path child_path(const Path& path, const ModuleFacts& parent, const std::string& key,
                         const ModuleFacts& child);

  enum class Visit : uint8_t { kFirst, kAgain, kEnough };
  Visit visit(const Path& path, const ModuleFacts& facts, const Words& child_keys);

  std::vector<Layer> layers;

 private:
  std::map<const void*, size_t> index_of_;
  std::map<std::string, int> uses_of_name_;
  std::set<std::pair<size_t, std::string>> aliases_;  // each with its layer
};

template <class Module>
struct NamedModel {
  std::vector<Layer> layers;    // depth first, in the order of registration
  std::vector<Module> modules;  // one for each layer
};

template <ModuleTree Tree>
class Walker {
 public:
  using Module = typename Tree::Module;

  static NamedModel<Module> walk(const NamedModules<Module>& roots) {
    Walker walker;
    for (const auto& [name, root] : roots)
      walker.descend(root, Tree::facts(root), {name, name, true});
    return {std::move(walker.namer_.layers), std::move(walker.modules_)};
  }

 private:
  void descend(const Module& module, const ModuleFacts& facts, LayerNamer::Path path) {
    // A module may keep a reference to one of its ancestors.
    if (!ancestors_.insert(facts.identity).second) return;
    if (facts.debug_name) path.name = path.with_wrappers = *facts.debug_name;
    const NamedModules<Module> children = Tree::children(module);
    Words keys;
    bool is_wrapper = false;
    for (const auto& [key, child] : children) {
      keys.push_back(key);
      is_wrapper = is_wrapper || LayerNamer::is_wrapper_part(facts, key);
    }
    const auto visit = is_wrapper ? LayerNamer::Visit::kAgain : namer_.visit(path, facts, keys);
    if (visit == LayerNamer::Visit::kFirst) modules_.push_back(module);
    if (visit != LayerNamer::Visit::kEnough) {
      for (const auto& [key, child] : children) {
        const ModuleFacts child_facts = Tree::facts(child);
        descend(child, child_facts, LayerNamer::child_path(path, facts, key, child_facts));
      }
    }
    ancestors_.erase(facts.identity);
  }

  LayerNamer namer_;
  std::vector<Module> modules_;
  std::set<const void*> ancestors_;
};

Words names_of(const std::vector<Layer>& layers);

// "Linear" for "torch::nn::LinearImpl", "__torch__.torch.nn.Linear" and FSDP2's "FSDPLinear".
std::string plain_type_name(std::string name);

}  // namespace dlinspect::naming
