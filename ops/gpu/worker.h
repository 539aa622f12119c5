// A thread that waits where the coordinator must not.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>

namespace hvd::gpu {

// Runs tasks in the order given. They must not throw.
class Worker {
 public:
  Worker() : thread_(serve, tasks_) {}
  Worker(const Worker&) = delete;
  // After a failure a task may wait for ever, so only `stop` waits for the thread.
  ~Worker() {
    if (thread_.joinable()) submit(nullptr), thread_.detach();
  }

  void submit(std::function<void()> task) {
    {
      const std::lock_guard<std::mutex> lock(tasks_->mutex);
      tasks_->waiting.push_back(std::move(task));
    }
    tasks_->arrived.notify_one();
  }

  // Waits for the tasks given so far, unless it is one of them that calls.
  void drain() {
    if (std::this_thread::get_id() == thread_.get_id()) return;
    const auto reached = std::make_shared<std::promise<void>>();
    submit([reached] { reached->set_value(); });
    reached->get_future().wait();
  }

  void stop() {
    submit(nullptr);
    thread_.join();
  }

 private:
  struct Tasks {
    std::mutex mutex;
    std::condition_variable arrived;
    std::deque<std::function<void()>> waiting;
  };

  static void serve(std::shared_ptr<Tasks> tasks) {
    for (;;) {
      std::unique_lock<std::mutex> lock(tasks->mutex);
      tasks->arrived.wait(lock, [&] { return !tasks->waiting.empty(); });
      const std::function<void()> task = std::move(tasks->waiting.front());
      tasks->waiting.pop_front();
      lock.unlock();
      if (!task) return;
      task();
    }
  }

  const std::shared_ptr<Tasks> tasks_ = std::make_shared<Tasks>();
  std::thread thread_;
};

}  // namespace hvd::gpu
