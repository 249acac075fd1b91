#include "kernels/cpu/observe.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "kernels/cpu/block_range.h"
#include "kernels/cpu/scan.h"
#include "kernels/cpu/subnormals.h"

namespace dlinspect::cpu {
namespace {

// Note [Fixed chunks]: work is cut by element count, never by thread count, and the partial results
// are merged in index order. That is what gives the same bits on any number of threads.
constexpr int64_t kChunkElements = int64_t{1} << 16;

// Bounds the memory for partial results, however large the tensor.
constexpr int64_t kChunksPerWave = 4096;

void add_histogram(const ExponentCounts& counts, int64_t* histogram) {
  for (int bin = 0; bin < kHistogramBins; ++bin) {
    const int64_t count = counts.total(bin);
    if (count != 0) std::atomic_ref(histogram[bin]).fetch_add(count, std::memory_order_relaxed);
  }
}

Summary scan_chunk(const Elements& x, int64_t chunk, Needs needs, int64_t* histogram) {
  const int64_t begin = chunk * kChunkElements;
  const int64_t end = std::min(begin + kChunkElements, x.count);
  if ((needs & kNeedHistogram) == 0) return scan(x, begin, end, needs, nullptr);
  ExponentCounts counts;
  const Summary summary = scan(x, begin, end, needs, &counts);
  add_histogram(counts, histogram);
  return summary;
}

Summary summarize(const Elements& x, Needs needs, int64_t* histogram, ParallelFor parallel_for) {
  const int64_t chunks = ceil_div(x.count, kChunkElements);
  if (chunks == 1) return scan_chunk(x, 0, needs, histogram);

  Summary total{};
  std::vector<Summary> partials;
  for (int64_t first = 0; first < chunks; first += kChunksPerWave) {
    partials.resize(std::min(kChunksPerWave, chunks - first));
    parallel_for(std::ssize(partials), [&](int64_t begin, int64_t end) {
      const KeepSubnormals keep_subnormals;
      for (int64_t i = begin; i < end; ++i) {
        partials[i] = scan_chunk(x, first + i, needs, histogram);
      }
    });
    for (const Summary& partial : partials) merge(total, partial);
  }
  return total;
}

}  // namespace

void observe(const TensorView& x, int64_t* state, StateShape shape, ParallelFor parallel_for) {
  const Needs needs = state[kGateWord] & (shape.histogram ? ~Needs{0} : ~kNeedHistogram);
  const int64_t count = x.numel();
  if (needs == 0 || count == 0) return;

  const KeepSubnormals keep_subnormals;
  std::array<int64_t, kFixedWords + 2 * kMaxBlockStats + kHistogramBins> seen;
  std::fill_n(seen.begin(), shape.words(), 0);
  Summary summary{};
  summary.count = count;
  if ((needs & kNeedExtremes) != 0) {
    summary = summarize(as_elements(x), needs, &seen[shape.histogram_word()], parallel_for);
  }
  store_summary(seen.data(), summary);
  for (int i = 0; i < shape.block_stats; ++i) {
    if ((needs & need_block(i)) == 0) continue;
    const auto spec = bit_cast<BlockSpec>(state[block_spec_word(i)]);
    seen[block_range_word(i)] = bit_cast<int64_t>(widest_block(as_matrix(x), spec, parallel_for));
  }

  static std::mutex merging;
  const std::scoped_lock lock(merging);
  merge_state(state, seen.data(), shape);
}

}  // namespace dlinspect::cpu
