#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

namespace dlinspect::record {

// A bounded queue with one consumer. Producers wait for it only while it makes progress: one that
// has finished nothing for `patience` counts as stuck, and nobody waits again until it moves.
template <class T>
class Channel {
 public:
  Channel(size_t capacity, std::chrono::milliseconds patience)
      : capacity_(capacity), patience_(patience) {}

  // Returns false, dropping the item, if the consumer is stuck.
  bool push(T item) {
    std::unique_lock lock(mutex_);
    if (!wait_on_consumer(lock, [this] { return items_.size() < capacity_; })) return false;
    items_.push_back(std::move(item));
    arrived_.notify_one();
    return true;
  }

  // Marks the previous item as done and waits for the next. Returns nothing once closed and empty.
  std::optional<T> pop() {
    std::unique_lock lock(mutex_);
    busy_ = stuck_ = false;
    progressed_.notify_all();
    arrived_.wait(lock, [this] { return closed_ || !items_.empty(); });
    if (items_.empty()) return std::nullopt;
    busy_ = true;
    std::optional<T> item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  // Waits until every item is done. Returns false if the consumer is stuck.
  bool drain() {
    std::unique_lock lock(mutex_);
    return wait_on_consumer(lock, [this] { return items_.empty() && !busy_; });
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    arrived_.notify_one();
  }

 private:
  template <class Condition>
  bool wait_on_consumer(std::unique_lock<std::mutex>& lock, const Condition& condition) {
    while (!condition()) {
      if (stuck_) return false;
      stuck_ = progressed_.wait_for(lock, patience_) == std::cv_status::timeout;
    }
    return true;
  }

  size_t capacity_;
  std::chrono::milliseconds patience_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::condition_variable progressed_;
  std::deque<T> items_;
  bool busy_ = false;
  bool stuck_ = false;
  bool closed_ = false;
};

}  // namespace dlinspect::record
