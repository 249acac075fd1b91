// The order in which a step produces its tensors.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "csrc/record/step_record.h"

namespace dlinspect::diff {

class ExecutionOrder {
 public:
  enum class Pass : uint8_t { kForward, kLoss, kBackward, kAfter };
  using Position = std::tuple<Pass, double, double>;

  // `layers` are in model order, which stands in for whatever `calls` does not tell.
  ExecutionOrder(std::span<const std::string> layers, std::span<const record::Call> calls);

  [[nodiscard]] Position position(const std::string& layer, std::string_view tensor) const;

 private:
  // When a pass enters a layer, and when it leaves it.
  struct Visit {
    double entry = 0;
    double exit = 0;
  };
  using Visits = std::map<std::string, Visit, std::less<>>;

  static const Visit* of_owner(const Visits& visits, std::string_view layer);
  [[nodiscard]] Visit forward_visit(const std::string& layer) const;
  [[nodiscard]] Visit backward_visit(const std::string& layer) const;

  Visits in_model_;
  Visits forward_;
  Visits backward_;
};

}  // namespace dlinspect::diff
