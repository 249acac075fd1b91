// Series in the compact form that the page embeds. series.js reads it.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "csrc/diagnose/series.h"

namespace dlinspect::page {

// Note [Encoded series]: base64 of LEB128 numbers. A point has its first step, counted from that of
// the point before it or from `origin`; its width times 4, plus 2 if it has non-finite values and 1
// if it has finite ones; and for those the change in `high`, zigzag coded, and `high - low`. Both
// are float32 bit patterns without their last 13 bits, so good to 0.05%.
//
// Neighbours that are alike are joined while they span no more than `resolution` steps.
std::string encode(std::span<const diagnose::Point> points, int64_t origin, double resolution);

}  // namespace dlinspect::page
