// Where each slot lies in the buffers that ranks all-reduce; see Note [Three rounds].
#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

#include "csrc/capture/plan.h"
#include "kernels/common/exchange.h"

namespace dlinspect::capture {

struct ExchangeLayout {
  // At first every slot is pooled over all ranks.
  explicit ExchangeLayout(const Plan& plan);

  // The merged arena, from host copies of the first two rounds.
  [[nodiscard]] std::vector<int64_t> unpack(std::span<const int64_t> first,
                                            std::span<const double> second);

  std::vector<exchange::Entry> entries;
  std::deque<bool> repeated;  // the last verdict for each slot
  int64_t arena_words;
  int64_t first_words = 0;
  int64_t second_words = 0;
  int64_t third_words = 0;
};

}  // namespace dlinspect::capture
