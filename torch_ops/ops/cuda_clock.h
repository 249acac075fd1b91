#pragma once

#include <memory>

#include "csrc/straggler/clock.h"

namespace dlinspect::ops {

std::unique_ptr<straggler::Clock> make_cuda_clock();

}  // namespace dlinspect::ops
