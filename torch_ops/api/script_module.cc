// The public functions for torch::jit::Module.
#include <torch/csrc/jit/api/module.h>

#include "csrc/naming/walker.h"
#include "torch_ops/api/exported.h"
#include "torch_ops/api/rows.h"

namespace dlinspect {
namespace {

struct ScriptTree {
  using Module = torch::jit::Module;

  static naming::NamedModules<Module> children(const Module& module) {
    naming::NamedModules<Module> found;
    for (const auto& child : module.named_children()) found.emplace_back(child.name, child.value);
    return found;
  }

  static naming::ModuleFacts facts(const Module& module) {
    naming::ModuleFacts facts;
    facts.identity = module._ivalue().get();
    facts.types = {naming::plain_type_name(module.type()->str())};
    facts.is_list = facts.types.front() == "ModuleList";
    for (const auto& parameter : module.named_parameters(false)) {
      facts.parameters.push_back(parameter.name);
    }
    if (const c10::IValue name = module.attr("debug_name", {}); name.isString()) {
      facts.debug_name = name.toStringRef();
    }
    if (const c10::IValue number = module.attr("layer_number", {}); number.isInt()) {
      facts.layer_number = number.toInt();
    }
    return facts;
  }
};

}  // namespace

std::vector<std::string> layer_names(const torch::jit::Module& model) {
  return naming::names_of(naming::Walker<ScriptTree>::walk({{naming::kRootName, model}}).layers);
}

std::vector<Row> read_exported(const torch::jit::Module& model, bool reset) {
  std::map<std::string, at::Tensor> tensors;
  for (const auto& attribute : model.named_attributes()) {
    if (attribute.value.isTensor()) tensors.emplace(attribute.name, attribute.value.toTensor());
  }
  return rows_of(read_exported_tensors(tensors, reset));
}

}  // namespace dlinspect
