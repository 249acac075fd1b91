#pragma once

#include <filesystem>
#include <functional>

#include "csrc/record/step_record.h"
#include "csrc/text/words.h"

namespace dlinspect::record {

// Streams the steps of a run that no later part supersedes. The run may be live or killed. Returns
// a warning for each file with damaged lines, which are skipped.
Words read_run(const std::filesystem::path& run, const std::function<void(StepRecord&&)>& take);

}  // namespace dlinspect::record
