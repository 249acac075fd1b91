// Reads the statistics of a model that came from `for_export`, given its tensors by name.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "csrc/record/step_record.h"

namespace dlinspect {

// Finds manifests at any depth, since the model may have been wrapped before it was exported.
C10_EXPORT record::StepRecord read_exported_tensors(
    const std::map<std::string, at::Tensor>& tensors, bool reset);

// The rows of one state, or nothing if it has seen no element.
std::optional<record::SlotRecord> read_slot(const std::string& layer, const std::string& tensor,
                                            const at::Tensor& state,
                                            const std::vector<std::string>& stats, bool reset);

}  // namespace dlinspect
