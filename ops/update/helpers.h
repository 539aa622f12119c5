// Threads that take updates off the coordinator, on a rank that has several cores.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace hvd {

class Helpers {
 public:
  // Never destroyed: its threads may be at work when the process exits.
  static Helpers& of_process() {
    static Helpers& helpers = *new Helpers;
    return helpers;
  }

  void resize(size_t threads) {
    const std::lock_guard<std::mutex> lock(mutex_);
    wanted_ = threads;
  }

  // If all helpers have enough to do, the caller does the task itself.
  void run(std::function<void()> task) {
    std::unique_lock<std::mutex> lock(mutex_);
    if (tasks_.size() >= 2 * wanted_) {
      lock.unlock();
      return task();
    }
    for (; started_ < wanted_; ++started_) std::thread([this] { serve(); }).detach();
    tasks_.push_back(std::move(task));
    lock.unlock();
    news_.notify_one();
  }

 private:
  void serve() {
    for (;;) {
      std::unique_lock<std::mutex> lock(mutex_);
      news_.wait(lock, [&] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable news_;
  std::deque<std::function<void()>> tasks_;
  size_t wanted_ = 0, started_ = 0;
};

}  // namespace hvd
