// The `stats` lists of the logging features.
#pragma once

#include <vector>

#include "csrc/config/config.h"

namespace dlinspect::config {

std::vector<Stat> parse_stats(const Target& target, Words& warnings);

// Items are spelt `[<recipe>_]<measure>[_columnwise]`. With `nvfp4` they take no recipe.
std::vector<QuantStat> parse_quant_stats(const Target& target, bool nvfp4, Words& warnings);

}  // namespace dlinspect::config
