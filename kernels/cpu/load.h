// Brings a cache-sized piece of any tensor into a form that the vector loops read.
#pragma once

#include <cstdint>

#include "kernels/common/tensor_view.h"

namespace dlinspect::cpu {

// Elements [begin, begin + count) side by side: in place if they lie so, else copied to `buffer`.
const void* gather(const Elements& x, int64_t begin, int64_t count, void* buffer);

// Decodes `count` elements that lie `stride` apart. Decoding to float is exact only for the formats
// whose Real is float.
template <class Real>
void decode(const void* data, DType dtype, int64_t stride, int64_t count, Real* out);

}  // namespace dlinspect::cpu
