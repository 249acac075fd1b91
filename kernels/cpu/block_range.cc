#include "kernels/cpu/block_range.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <mutex>
#include <stdexcept>

#include "kernels/cpu/load.h"
#include "kernels/cpu/subnormals.h"

namespace dlinspect::cpu {
namespace {

constexpr int64_t kStripColumns = 1024;
constexpr int64_t kElementsWorthAThread = int64_t{1} << 15;

// Takes the blocks that lie side by side in columns [left, right) of one band of rows, reading
// along the rows whatever the blocks' shape.
void scan_strip(const Matrix& x, BlockShape block, int64_t top, int64_t left, int64_t right,
                WidestBlock& widest) {
  const int64_t bytes = element_bytes(x.dtype);
  const int64_t bottom = std::min(top + block.rows, x.rows);
  std::array<double, kStripColumns> values;
  BlockExtremes open_block;
  int64_t columns_in_block = 0;

  for (int64_t first = left; first < right; first += kStripColumns) {
    const int64_t width = std::min(kStripColumns, right - first);
    std::array<BlockExtremes, kStripColumns> columns;
    for (int64_t row = top; row < bottom; ++row) {
      const int64_t offset = x.row_layout.offset_of(row) + first * x.column_stride;
      decode(static_cast<const std::byte*>(x.data) + offset * bytes, x.dtype, x.column_stride,
             width, values.data());
      for (int64_t i = 0; i < width; ++i) columns[i].add(values[i]);
    }
    for (int64_t i = 0; i < width; ++i) {
      open_block.add(columns[i]);
      if (++columns_in_block < block.columns) continue;
      widest.add(open_block);
      open_block = {};
      columns_in_block = 0;
    }
  }
  widest.add(open_block);
}

uint64_t widest_of_shape(const Matrix& x, BlockShape block, ParallelFor parallel_for) {
  const int64_t strip_width = std::max<int64_t>(kStripColumns / block.columns, 1) * block.columns;
  const int64_t strips = ceil_div(x.columns, strip_width);
  uint64_t key = 0;
  std::mutex merging;
  parallel_for(ceil_div(x.rows, block.rows) * strips, [&](int64_t begin, int64_t end) {
    const KeepSubnormals keep_subnormals;
    WidestBlock widest;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t left = task % strips * strip_width;
      const int64_t right = std::min(left + strip_width, x.columns);
      scan_strip(x, block, task / strips * block.rows, left, right, widest);
    }
    const std::scoped_lock lock(merging);
    key = std::max(key, widest.key());
  });
  return key;
}

}  // namespace

uint64_t widest_block(const Matrix& x, BlockSpec spec, ParallelFor parallel_for) {
  if (spec.size < 1) throw std::invalid_argument("the state is damaged: its block size is below 1");
  if (x.rows * x.columns < kElementsWorthAThread) parallel_for = run_serially;
  uint64_t key = 0;
  for (int orientation = 0; orientation < orientations(spec); ++orientation) {
    key = std::max(key, widest_of_shape(x, block_shape(spec, orientation), parallel_for));
  }
  return key;
}

}  // namespace dlinspect::cpu
