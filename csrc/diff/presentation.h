// A comparison, for people and for programs.
#pragma once

#include <string>

#include "csrc/diff/diff.h"
#include "csrc/text/json.h"

namespace dlinspect::diff {

// Without the warnings.
std::string as_text(const Comparison& comparison);

Json as_json(const Comparison& comparison);

}  // namespace dlinspect::diff
