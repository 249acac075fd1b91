#pragma once

#include <dlinspect/dlinspect.h>

#include <vector>

#include "csrc/record/step_record.h"

namespace dlinspect {

inline std::vector<Row> rows_of(const record::StepRecord& step) {
  std::vector<Row> rows;
  record::for_each_row(step, [&](const record::SlotRecord* slot, const record::Value& value) {
    if (slot != nullptr) rows.push_back({slot->layer, slot->tensor, value.stat, value.value});
  });
  return rows;
}

}  // namespace dlinspect
