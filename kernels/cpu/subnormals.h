#pragma once

#include <cfenv>
#include <limits>

namespace dlinspect::cpu {

// Undoes flush-to-zero for a scope. The mode is per thread (torch.set_flush_denormal sets only the
// caller's), so it would hide subnormals and make results depend on which thread ran a chunk.
class KeepSubnormals {
 public:
  KeepSubnormals() {
    const volatile float tiny = std::numeric_limits<float>::denorm_min();
    flushing_ = tiny + tiny == 0;
    if (flushing_) {
      std::fegetenv(&saved_);
      std::fesetenv(FE_DFL_ENV);
    }
  }
  ~KeepSubnormals() {
    if (flushing_) std::fesetenv(&saved_);
  }
  KeepSubnormals(const KeepSubnormals&) = delete;
  KeepSubnormals& operator=(const KeepSubnormals&) = delete;

 private:
  bool flushing_;
  std::fenv_t saved_{};
};

}  // namespace dlinspect::cpu
