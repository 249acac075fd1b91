#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "csrc/capture/plan.h"

namespace dlinspect::capture {

// Finds slots that saw nothing on their first due step, so that a gap in the log is never silent.
class SilentSlots {
 public:
  SilentSlots(const Plan& plan, Words model_names)
      : plan_(plan), model_names_(std::move(model_names)), checked_(plan.slots().size()) {}

  // Returns one warning for all such slots of this step. Each slot is checked once.
  std::optional<std::string> check(int64_t step, const DueRules& due,
                                   std::span<const int64_t> arena);

 private:
  const Plan& plan_;
  Words model_names_;
  std::vector<bool> checked_;
};

}  // namespace dlinspect::capture
