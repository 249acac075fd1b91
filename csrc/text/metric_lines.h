// The lines of nvdlfw-inspect's statistics file.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace dlinspect {

// One line for each name, stamped with the local time.
std::string metric_lines(std::span<const std::string> names, std::span<const double> values,
                         int64_t iteration);

}  // namespace dlinspect
