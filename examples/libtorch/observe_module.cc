// Names the layers of a torch::nn::Module, and observes their outputs and gradients.
#include <dlinspect/dlinspect.h>
#include <torch/nn/modules/linear.h>

#include <cstdio>

struct Mlp : torch::nn::Module {
  torch::nn::Linear up = register_module("up", torch::nn::Linear(8, 32));
  torch::nn::Linear down = register_module("down", torch::nn::Linear(32, 2));
  dlinspect::Observer observer{*this, {"numel", "std", "cur_amax"}};  // after the layers

  at::Tensor forward(const at::Tensor& x) { return watched(down, watched(up, x).relu()); }

  // LibTorch has no module hooks, so the model passes its tensors in itself.
  at::Tensor watched(torch::nn::Linear& layer, const at::Tensor& x) {
    at::Tensor y = layer(x);
    observer.observe(*layer, "output", y);
    y.register_hook([this, layer](const at::Tensor& gradient) {
      observer.observe(*layer, "gradient", gradient);
    });
    return y;
  }
};

int main() try {
  Mlp model;
  for (const std::string& name : dlinspect::layer_names(model)) std::puts(name.c_str());
  for (int batch = 0; batch < 3; ++batch) model.forward(torch::randn({4, 8})).sum().backward();
  for (const dlinspect::Row& row : model.observer.read()) {
    std::printf("%-12s %-10s %-8s %.9g\n", row.layer.c_str(), row.tensor.c_str(), row.stat.c_str(),
                row.value);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
