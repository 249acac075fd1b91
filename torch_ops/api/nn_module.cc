// The public functions for torch::nn::Module.
#include <torch/nn/module.h>

#include <map>
#include <mutex>
#include <utility>

#include "csrc/config/stat_names.h"
#include "csrc/naming/walker.h"
#include "torch_ops/api/exported.h"
#include "torch_ops/api/op_calls.h"
#include "torch_ops/api/rows.h"

namespace dlinspect {
namespace {

struct CppTree {
  using Module = const torch::nn::Module*;

  static naming::NamedModules<Module> children(const Module& module) {
    naming::NamedModules<Module> found;
    for (const auto& child : module->named_children()) {
      found.emplace_back(child.key(), child.value().get());
    }
    return found;
  }

  static naming::ModuleFacts facts(const Module& module) {
    naming::ModuleFacts facts;
    facts.identity = module;
    facts.types = {naming::plain_type_name(module->name())};
    facts.is_list = facts.types.front() == "ModuleList";
    facts.parameters = module->named_parameters(false).keys();
    return facts;
  }
};

naming::NamedModel<CppTree::Module> walk(const torch::nn::Module& model) {
  return naming::Walker<CppTree>::walk({{naming::kRootName, &model}});
}

}  // namespace

std::vector<std::string> layer_names(const torch::nn::Module& model) {
  return naming::names_of(walk(model).layers);
}

struct Observer::Slots {
  Words stats;
  Words layer_names;
  std::map<const torch::nn::Module*, size_t> index_of;
  std::mutex mutex;
  std::map<std::pair<size_t, std::string>, at::Tensor> states;
};

Observer::Observer(const torch::nn::Module& model, std::vector<std::string> stats)
    : slots_(std::make_shared<Slots>()) {
  for (std::string& name : stats) name = parse_stat(name).name();
  slots_->stats = std::move(stats);
  const auto [layers, modules] = walk(model);
  for (size_t i = 0; i < layers.size(); ++i) {
    slots_->layer_names.push_back(layers[i].name);
    slots_->index_of[modules[i]] = i;
  }
}

void Observer::observe(const torch::nn::Module& layer, const std::string& tensor,
                       const at::Tensor& x) {
  const auto index = slots_->index_of.find(&layer);
  TORCH_CHECK_VALUE(index != slots_->index_of.end(), "this ", layer.name(),
                    " is not part of the Observer's model; register it before making the Observer");
  const std::scoped_lock lock(slots_->mutex);
  at::Tensor& state = slots_->states[{index->second, tensor}];
  if (!state.defined()) {
    const c10::InferenceMode make_ordinary_tensor(false);
    state = call::new_state(slots_->stats, x.device());
  }
  call::observe(x, state, false);
}

std::vector<Row> Observer::read(bool reset) {
  const std::scoped_lock lock(slots_->mutex);
  record::StepRecord step;
  for (const auto& [slot, state] : slots_->states) {
    const std::string& layer = slots_->layer_names[slot.first];
    if (auto record = read_slot(layer, slot.second, state, slots_->stats, reset)) {
      step.slots.push_back(std::move(*record));
    }
  }
  return rows_of(step);
}

}  // namespace dlinspect
