#include "torch_ops/bindings/gradient_hooks.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>
#include <utility>

namespace dlinspect::bindings {
namespace {

using Gradients = torch::autograd::variable_list;
using torch::dynamo::autograd::CompiledNodeArgs;

std::atomic<bool> met_compiled_autograd = false;

class OutputHook : public torch::autograd::FunctionPreHook {
 public:
  OutputHook(size_t index, const py::object& observer, const at::Tensor& state)
      : index_(index), slot_(observer, state) {}

  Gradients operator()(const Gradients& received) override {
    slot_.observe(received.at(index_));
    return received;
  }

  void compiled_args(CompiledNodeArgs& /*args*/) const override { met_compiled_autograd = true; }

 private:
  size_t index_;
  GradientSlot slot_;
};

class Shares : public std::enable_shared_from_this<Shares> {
 public:
  Shares(size_t expected, const py::object& observer, const at::Tensor& state)
      : expected_(expected), slot_(observer, state) {}

  void add(const at::Tensor& sent, const std::optional<ViewRegion>& region) {
    at::Tensor share = sent.defined() && sent.requires_grad() ? sent.detach() : sent;
    try {
      if (region && share.defined()) share = region->cut_from(share);
    } catch (const c10::Error& error) {  // as for batched gradients
      slot_.refuse(error);
      share.reset();
    }
    std::unique_lock lock(mutex_);
    if (share.defined()) total_ = total_.defined() ? total_.add(share) : share;
    const size_t arrived = ++arrived_;
    lock.unlock();
    if (arrived == expected_) {
      finish();
    } else if (arrived == 1) {
      // A node that only feeds an unused output never runs.
      torch::autograd::Engine::get_default_engine().queue_callback(
          [self = shared_from_this()] { self->finish(); });
    }
  }

 private:
  void finish() {
    std::unique_lock lock(mutex_);
    const at::Tensor total = std::exchange(total_, {});
    arrived_ = 0;
    lock.unlock();
    slot_.observe(total);
  }

  size_t expected_;
  GradientSlot slot_;
  std::mutex mutex_;  // a graph that is kept may be run backward by several threads
  size_t arrived_ = 0;
  at::Tensor total_;
};

class ShareHook : public torch::autograd::FunctionPostHook {
 public:
  ShareHook(const Sender& sender, std::shared_ptr<Shares> shares)
      : index_(sender.index), region_(sender.region), shares_(std::move(shares)) {}

  Gradients operator()(const Gradients& sent, const Gradients& /*received*/) override {
    shares_->add(sent.at(index_), region_);
    return sent;
  }

  void compiled_args(CompiledNodeArgs& /*args*/) const override { met_compiled_autograd = true; }

 private:
  size_t index_;
  std::optional<ViewRegion> region_;
  std::shared_ptr<Shares> shares_;
};

}  // namespace

bool has_met_compiled_autograd() { return met_compiled_autograd; }

bool hook_gradient(const at::Tensor& y, const py::object& observer, const at::Tensor& state) {
  const NodePointer& node = y.grad_fn();
  // Python's hooks run as one, so behind one of them ours would also follow those added later.
  const auto is_ours = [](const auto& hook) { return dynamic_cast<OutputHook*>(hook.get()); };
  if (!node || !std::ranges::all_of(node->tensor_pre_hooks(), is_ours)) return false;
  node->add_tensor_pre_hook(std::make_unique<OutputHook>(y.output_nr(), observer, state));
  return true;
}

void hook_shares(const std::vector<Sender>& senders, const py::object& observer,
                 const at::Tensor& state) {
  const auto shares = std::make_shared<Shares>(senders.size(), observer, state);
  for (const Sender& sender : senders) {
    sender.node->add_post_hook(std::make_unique<ShareHook>(sender, shares));
  }
}

}  // namespace dlinspect::bindings
