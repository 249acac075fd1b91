// dlinspect for LibTorch programs. Linking the CMake target dlinspect::dlinspect also registers
// torch.ops.dlinspect, which torch::jit::load needs for a model that came from `for_export`.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <string>
#include <vector>

namespace torch::jit {
struct Module;
}
namespace torch::nn {
class Module;
}

namespace dlinspect {

struct Row {
  std::string layer;
  std::string tensor;
  std::string stat;
  double value;
};

// The names that `dlinspect.layer_names` gives in Python: rooted at "model", depth first.
C10_EXPORT std::vector<std::string> layer_names(const torch::jit::Module& model);
C10_EXPORT std::vector<std::string> layer_names(const torch::nn::Module& model);

// The statistics of all calls since the export, or since the last read with `reset`.
C10_EXPORT std::vector<Row> read_exported(const torch::jit::Module& model, bool reset = false);

// Gathers statistics for the layers of a C++ model. LibTorch has no module hooks, so the model's
// `forward` passes its tensors in. Safe to call from several threads.
class C10_EXPORT Observer {
 public:
  // Names the layers that `model` has now. Throws for an unknown statistic.
  Observer(const torch::nn::Module& model, std::vector<std::string> stats);

  // Merges `x` into the slot (layer, tensor). `layer` must be part of the model.
  void observe(const torch::nn::Module& layer, const std::string& tensor, const at::Tensor& x);

  // In model order.
  std::vector<Row> read(bool reset = false);

 private:
  struct Slots;
  std::shared_ptr<Slots> slots_;
};

}  // namespace dlinspect
