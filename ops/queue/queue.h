// The tensor queue: the uses of every name in the order of submission. Only a name's oldest use is
// ever offered to the other ranks, so uses of one name cannot be paired wrongly. On the CPU it also waits
// for the results of the use before it, which it may read. On a GPU the launcher keeps that order.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_map>

#include "queue/use.h"

namespace hvd {

// Learns whether other tensors tend to follow this one closely. If not, it closes its bucket and a
// round starts at once; if so, it waits for them, for the cycle time at most.
class FollowerPredictor {
 public:
  bool expected() const { return expected_; }
  void came(bool awaited) {
    if (awaited) penalty_ = 0;
    if (distrust_ > 0) --distrust_;
    else expected_ = true;
  }
  // What follows may be waiting for this tensor's result, so each vain wait delays the next try more.
  void never_came() {
    expected_ = false;
    distrust_ = penalty_;
    penalty_ = std::clamp(penalty_ * 8, 8, 4096);
  }

 private:
  bool expected_ = false;
  int distrust_ = 0, penalty_ = 0;
};

struct Slot {
  enum class Head { kNotReady, kFresh, kBehindRunning, kOffered, kRequested };
  const std::string* name = nullptr;
  std::shared_ptr<Use> oldest;
  Use* newest = nullptr;
  Use* running = nullptr;  // on the CPU: the last that was taken, until its transfer is finished
  Head head = Head::kNotReady;
  int bit = -1;  // stands for `cached_signature`
  std::string cached_signature;
  FollowerPredictor followers;
};

struct Miss {
  std::string name, signature, fault;
};

struct Outstanding {
  std::string name, signature;
  bool ready;
  double seconds;
  bool awaited;  // this use, or a later one of its name
};

class Queue {
 public:
  // Any thread.
  void submit(const std::string& name, const std::shared_ptr<Use>& use);
  // Takes back a use that never became ready, and that no other thread knows of.
  void retract(Use& use);
  void mark_ready(Use& use, std::string fault = "");
  // A transfer calls both: the first while it still has its uses, and the second once it has dropped them.
  void free_names(const std::vector<std::shared_ptr<Use>>& uses);
  void finished(size_t uses);
  // Later uses belong to the next training step.
  void end_step();
  double waited() const { return 1e-9 * double(*waited_ns_); }
  void wake();
  void close(std::string reason);
  size_t pending() const { return pending_.load(); }
  static size_t pending_in_process();
  std::vector<Outstanding> outstanding();
  double longest_wait();
  double busy_seconds();  // with uses running
  double running_for() const { return running_ ? now() - moved_at_ : 0; }

  // The coordinator's thread.
  struct News {
    bool new_offers, needs_python;
  };
  News await_news(double seconds);
  bool has_news();  // so that `await_news` would not wait
  bool has_offers();
  bool has_work_waiting();
  void add_offers(uint64_t* words, size_t count);
  std::vector<Miss> misses();
  void bind(const std::string& name, int bit);
  void unbind(int bit);
  std::vector<std::shared_ptr<Use>> take(const std::vector<int32_t>& bits);
  std::vector<std::shared_ptr<Use>> take(const std::vector<std::string>& names);
  void set_batching(double cycle_seconds, int64_t threshold);
  // An idle core is slow to wake, so with cores to spare the coordinator spins for GPU tensors, this long at most.
  void set_gpu_spin(double seconds) { gpu_spin_ = seconds; }
  double gpu_spin() const { return gpu_spin_; }
  // Likewise for any tensor, right after a round.
  void set_idle_spin(double seconds) { idle_spin_ = seconds; }

 private:
  void stir();
  void count_running(size_t uses);
  void spin_for_news(std::unique_lock<std::mutex>& lock, double until);
  bool joins_bucket(Slot& slot);
  void make_due(Slot& slot);
  void classify();
  std::shared_ptr<Use> pop(Slot* slot, Slot::Head expected);
  void withdraw(Slot& slot);
  void forget_if_unused(Slot& slot);

  std::mutex mutex_;
  std::condition_variable news_;
  std::unordered_map<std::string, Slot> slots_;
  std::vector<Slot*> by_bit_;
  std::vector<uint64_t> offers_;
  size_t offered_ = 0, requested_ = 0;
  std::vector<Miss> misses_;
  std::atomic<size_t> pending_{0}, running_{0};  // running: taken and not finished
  std::atomic<double> moved_at_{0};              // when uses were last taken
  double busy_since_ = 0, busy_seconds_ = 0;
  std::string closed_;
  std::thread::id coordinator_;
  bool woken_ = false, new_offers_ = false;

  // The bucket: ready uses that the coordinator has not seen.
  std::vector<Slot*> fresh_;
  int64_t fresh_bytes_ = 0, threshold_ = 0;
  double cycle_ = 0, lull_ = 0;  // with no arrival for a lull, the bucket goes
  double opened_at_ = 0, latest_at_ = 0, deadline_ = 0;
  Slot* latest_ = nullptr;
  bool latest_is_on_gpu_ = false;
  bool due_ = false;

  const std::shared_ptr<std::atomic<int64_t>> waited_ns_ = std::make_shared<std::atomic<int64_t>>(0);
  std::shared_ptr<StepWait> step_ = std::make_shared<StepWait>(waited_ns_);

  double gpu_spin_ = 0;
  std::atomic<double> idle_spin_{0};
  alignas(64) std::atomic<uint32_t> stirs_{0};  // what a spinning coordinator reads in place of `news_`
};

}  // namespace hvd
