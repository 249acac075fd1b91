#include "kernels/cpu/block_range.h"

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <stdexcept>

#include "kernels/cpu/load.h"
#include "kernels/cpu/subnormals.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/block_range.cc"
#include <hwy/foreach_target.h>  // must precede highway.h
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dlinspect::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
namespace {

constexpr int64_t kStripColumns = 1024;

// BlockExtremes for each column of a strip, as two arrays so that vectors can update them.
class ColumnExtremes {
 public:
  // `values` must be readable up to a whole number of vectors.
  void add_row(const double* values, int64_t width, bool is_first) {
    const auto magnitude_bits = hn::Set(d_, UINT64_MAX >> 1);
    for (int64_t i = 0; i < width; i += lanes()) {
      const auto bits = hn::BitCast(d_, hn::Load(hn::ScalableTag<double>(), values + i));
      auto largest = hn::And(bits, magnitude_bits);
      auto below_smallest = hn::Sub(largest, hn::Set(d_, 1));
      if (!is_first) {
        largest = hn::Max(largest, hn::Load(d_, largest_ + i));
        below_smallest = hn::Min(below_smallest, hn::Load(d_, below_smallest_ + i));
      }
      hn::Store(largest, d_, largest_ + i);
      hn::Store(below_smallest, d_, below_smallest_ + i);
    }
  }

  [[nodiscard]] BlockExtremes of_columns(int64_t begin, int64_t end) const {
    BlockExtremes extremes;
    if (end - begin >= lanes()) {
      auto largest = hn::Zero(d_);
      auto below_smallest = hn::Set(d_, UINT64_MAX);
      for (; begin + lanes() <= end; begin += lanes()) {
        largest = hn::Max(largest, hn::LoadU(d_, largest_ + begin));
        below_smallest = hn::Min(below_smallest, hn::LoadU(d_, below_smallest_ + begin));
      }
      extremes = {hn::GetLane(hn::MaxOfLanes(d_, largest)),
                  hn::GetLane(hn::MinOfLanes(d_, below_smallest))};
    }
    for (; begin < end; ++begin)
      extremes.add(BlockExtremes{largest_[begin], below_smallest_[begin]});
    return extremes;
  }

 private:
  [[nodiscard]] int64_t lanes() const { return static_cast<int64_t>(hn::Lanes(d_)); }

  hn::ScalableTag<uint64_t> d_;
  HWY_ALIGN uint64_t largest_[kStripColumns];
  HWY_ALIGN uint64_t below_smallest_[kStripColumns];
};

}  // namespace

// A strip is the blocks that lie side by side in one band of rows, up to about kStripColumns wide.
// It is read along the rows, whatever the blocks' shape.
int64_t strip_width(BlockShape block) {
  return std::max<int64_t>(kStripColumns / block.columns, 1) * block.columns;
}

uint64_t scan_strips(const Matrix& x, BlockShape block, int64_t begin, int64_t end) {
  const int64_t bytes = element_bytes(x.dtype);
  const int64_t strips_across = ceil_div(x.columns, strip_width(block));
  HWY_ALIGN double values[kStripColumns] = {};
  ColumnExtremes columns;
  WidestBlock widest;
  for (int64_t strip = begin; strip < end; ++strip) {
    const int64_t top = strip / strips_across * block.rows;
    const int64_t left = strip % strips_across * strip_width(block);
    const int64_t right = std::min(left + strip_width(block), x.columns);
    BlockExtremes wide_block;  // one that takes several turns of the loop
    for (int64_t first = left; first < right; first += kStripColumns) {
      const int64_t width = std::min(kStripColumns, right - first);
      for (int64_t row = top; row < std::min(top + block.rows, x.rows); ++row) {
        const int64_t offset = x.row_layout.offset_of(row) + first * x.column_stride;
        decode(static_cast<const std::byte*>(x.data) + offset * bytes, x.dtype, x.column_stride,
               width, values);
        columns.add_row(values, width, row == top);
      }
      if (block.columns > kStripColumns) {
        wide_block.add(columns.of_columns(0, width));
        continue;
      }
      for (int64_t i = 0; i < width; i += block.columns) {
        widest.add(columns.of_columns(i, std::min(i + block.columns, width)));
      }
    }
    widest.add(wide_block);
  }
  return widest.key();
}

}  // namespace dlinspect::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dlinspect::cpu {

HWY_EXPORT(strip_width);
HWY_EXPORT(scan_strips);

uint64_t widest_block(const Matrix& x, BlockSpec spec, ParallelFor parallel_for) {
  constexpr int64_t kElementsWorthAThread = int64_t{1} << 15;
  if (spec.size < 1) throw std::invalid_argument("the state is damaged: its block size is below 1");
  if (x.rows * x.columns < kElementsWorthAThread) parallel_for = run_serially;
  uint64_t key = 0;
  std::mutex merging;
  for (int orientation = 0; orientation < orientations(spec); ++orientation) {
    const BlockShape block = block_shape(spec, orientation);
    const int64_t strips_across = ceil_div(x.columns, HWY_DYNAMIC_DISPATCH(strip_width)(block));
    parallel_for(ceil_div(x.rows, block.rows) * strips_across, [&](int64_t begin, int64_t end) {
      const KeepSubnormals keep_subnormals;
      const uint64_t part = HWY_DYNAMIC_DISPATCH(scan_strips)(x, block, begin, end);
      const std::scoped_lock lock(merging);
      key = std::max(key, part);
    });
  }
  return key;
}

}  // namespace dlinspect::cpu
#endif
