// Bounded windows of samples, and their summaries.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

namespace dlinspect::straggler {

inline constexpr size_t kWindowSamples = 8192;

// The newest `capacity` values. Memory is taken as they come.
template <class T>
class Window {
 public:
  explicit Window(size_t capacity = kWindowSamples) : capacity_(capacity) {}

  void push(const T& value) {
    if (values_.size() < capacity_) {
      values_.push_back(value);
      return;
    }
    values_[oldest_] = value;
    oldest_ = (oldest_ + 1) % capacity_;
  }

  // Empties the window. The oldest value comes first.
  std::vector<T> take() {
    std::rotate(values_.begin(), values_.begin() + std::exchange(oldest_, 0), values_.end());
    return std::exchange(values_, {});
  }

  [[nodiscard]] size_t size() const { return values_.size(); }

 private:
  size_t capacity_;
  size_t oldest_ = 0;
  std::vector<T> values_;
};

// These reorder `values`, which hold no NaN, and return NaN if there are none.
double nth_lowest(std::span<double> values, size_t index);
double lower_median(std::span<double> values);
double upper_median(std::span<double> values);
double median(std::span<double> values);

struct Summary {
  double min;
  double max;
  double median;
  double mean;
  double deviation;
  double count;
};

// nvidia-resiliency-ext summarises the two in different ways, and its scores are kept: a section
// has the lower median and a sample's deviation, a kernel the middle and a population's.
Summary summarize_section(std::vector<double> samples);
Summary summarize_kernel(std::vector<double> samples);

}  // namespace dlinspect::straggler
