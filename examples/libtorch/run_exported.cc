// Loads a model that examples/export_model.py saved, runs it without Python, and prints its
// per-layer statistics.
#include <ATen/ops/arange.h>
#include <dlinspect/dlinspect.h>
#include <torch/csrc/jit/serialization/import.h>

#include <cstdio>

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::fputs("usage: run_exported MODEL.pt\n", stderr);
    return 2;
  }
  torch::jit::Module model = torch::jit::load(argv[1]);
  const at::NoGradGuard no_grad;
  for (const at::Tensor& tokens : at::arange(256).reshape({4, 2, 32}).unbind()) {
    model.forward({tokens});
  }
  for (const dlinspect::Row& row : dlinspect::read_exported(model)) {
    std::printf("%-36s %-10s %-8s %.9g\n", row.layer.c_str(), row.tensor.c_str(), row.stat.c_str(),
                row.value);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
