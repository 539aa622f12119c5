// One submission of a name: its memory, what the ranks must agree on, and how it completes.
#pragma once

#include <atomic>
#include <memory>
#include <memory_resource>
#include <string>
#include <vector>

#include "dtype.h"
#include "wait.h"

namespace hvd {

constexpr int64_t kCpu = -1;

// Python reads and writes rows as five int64.
struct Row {
  char* input;   // null: stand in with the reduction's neutral element
  char* output;  // null: no result is wanted
  int64_t bytes;
  DType type;
  int64_t device;
};
static_assert(sizeof(Row) == 5 * sizeof(int64_t), "only 64-bit platforms are supported");

// A range of elements.
struct Span {
  size_t begin, count;

  // Up to `most` elements from `first` on, as far as they lie in this span.
  Span clipped(size_t first, size_t most) const {
    return {first, first < begin + count ? std::min(most, begin + count - first) : 0};
  }
};

struct Slot;
class Forecast;
class Update;
namespace gpu {
class Event;
}

// The uses of one training step, for the time from the last one's being ready to the last one's end.
struct StepWait {
  explicit StepWait(std::shared_ptr<std::atomic<int64_t>> total) : waited_ns(std::move(total)) {}

  std::shared_ptr<std::atomic<int64_t>> waited_ns;  // of all steps
  std::atomic<size_t> open{0};
  std::atomic<double> last_ready_at{0};
};

// Room for small containers. Uses are made on one thread and freed on another, which makes malloc
// the largest cost of a small tensor.
template <size_t kBytes>
class Arena : public std::pmr::monotonic_buffer_resource {
 public:
  Arena() : monotonic_buffer_resource(bytes_, kBytes) {}

 private:
  alignas(8) char bytes_[kBytes];
};

class Use {
 protected:
  Arena<256> arena_;

 public:
  virtual ~Use() = default;

  // As Signature.encode writes it: int64 words (how many follow, priority, tensor count, and for
  // each tensor its type, device, dimension count and dimensions), then the encoded operation.
  std::pmr::string signature{&arena_};
  std::pmr::vector<Row> rows{&arena_};
  std::shared_ptr<Update> update;
  std::shared_ptr<Forecast> forecast;  // of a poll
  std::vector<char*> residuals;  // under 2bit compression or PowerSGD, one for each row
  int64_t ready_event = 0;
  bool tracked = false;  // a thread may call wait()
  bool in_background = false;  // a fork need not wait until the ranks agree on it
  int64_t tag = 0;       // the caller's

  // The queue's, under its lock.
  Slot* slot = nullptr;
  std::shared_ptr<Use> next;
  bool ready = false;
  std::string fault;  // why this rank cannot take part
  double submitted_at = 0, ready_at = 0;
  int64_t bytes = 0;
  std::shared_ptr<StepWait> step;

  // Its transfer's.
  int64_t bytes_summed = 0;
  bool released = false;

  // Once, after any update. An empty error is success.
  void end(const std::string& error) {
    if (step && --step->open == 0) *step->waited_ns += int64_t(1e9 * (now() - step->last_ready_at));
    release(error);
    if (!tracked) return;
    error_ = error;
    stage_.store(kDone);
    futex_wake(stage_);
  }
  bool wait(double seconds) { return wait_for(kDone, seconds); }
  // Its batch is on a GPU's stream, and complete at this event.
  void mark_launched(std::shared_ptr<gpu::Event> end) {
    end_on_gpu_ = std::move(end);
    uint32_t pending = kPending;
    if (stage_.compare_exchange_strong(pending, kLaunched) && launch_is_awaited_) futex_wake(stage_);
  }
  bool wait_for_launch(double seconds) { return launch_is_awaited_ = true, wait_for(kLaunched, seconds); }
  // Null unless it is launched and not done.
  std::shared_ptr<gpu::Event> end_on_gpu() const { return stage_ == kLaunched ? end_on_gpu_ : nullptr; }
  // Whether a thread has ever slept in wait().
  bool awaited() const { return awaited_.load(std::memory_order_relaxed); }
  bool done() const { return stage_ == kDone; }
  std::string error() const { return done() ? error_ : ""; }

 protected:
  virtual void release(const std::string&) {}

 private:
  static constexpr uint32_t kPending = 0, kLaunched = 1, kDone = 2;

  bool wait_for(uint32_t wanted, double seconds) {
    const uint32_t seen = stage_;
    if (seen >= wanted || seconds <= 0) return seen >= wanted;
    awaited_.store(true, std::memory_order_relaxed);
    futex_wait(stage_, seen, seconds);
    return stage_ >= wanted;
  }

  std::atomic<uint32_t> stage_{kPending};
  std::atomic<bool> awaited_{false}, launch_is_awaited_{false};
  std::shared_ptr<gpu::Event> end_on_gpu_;
  std::string error_;
};

}  // namespace hvd
