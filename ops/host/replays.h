// The plans that Python has made for cached entries. A round whose batches all have one runs without Python.
#pragma once

#include <deque>
#include <map>

#include "queue/fusion.h"
#include "queue/transfer.h"

namespace hvd {

class Cycle;

// How a batch runs without Python. Each back end has its own kind.
class Replay {
 public:
  virtual ~Replay() = default;
  // On the coordinator's thread, without the GIL. It sees to it that the transfer is finished, from any thread.
  virtual void start(Cycle& cycle, std::shared_ptr<Transfer> transfer) = 0;
  // Whether it fits any batch of its fusion class, and not only the entries that it was made for.
  virtual bool fits_its_class() const { return false; }
  // Whether `start` may wait for other ranks or for a device.
  virtual bool may_wait() const { return false; }
  virtual bool moves_tensors() const { return true; }
};

class Replays {
 public:
  struct Batch {
    std::vector<int32_t> bits;
    int64_t priority, bytes;
    std::shared_ptr<Replay> replay;
  };
  struct Ran {
    int32_t first_bit;
    size_t entries;
    int64_t bytes;
  };
  struct Totals {
    uint64_t batches = 0, polls = 0, entries = 0, bytes = 0;
  };
  // A bit, and the number of the last replayed round that had it. Python reads them as two int64.
  struct LastUse {
    int64_t bit, round;
  };

  // The coordinator's thread.
  void remember(const std::vector<int32_t>& bits, const std::vector<Traits>& traits, std::shared_ptr<Replay> replay);
  // For when a bit changes its meaning, or the fusion threshold changes.
  void reset(int64_t fusion_threshold);
  // Whether every batch of an agreed bit vector has a plan. If so, they count as run.
  bool find(const uint64_t* words, size_t count, std::vector<Batch>& batches);
  // What has run since the last call, with the rounds counted from 1. It empties `recent`.
  std::vector<LastUse> take_last_uses();

  // Any thread.
  std::atomic<bool> enabled{false};
  Totals totals();
  std::deque<Ran> recent();

 private:
  struct Entry {
    bool is_known = false;
    Traits traits{};
    std::shared_ptr<Replay> of_class;
    int64_t last_round = 0;
  };

  void note(const std::vector<Batch>& batches);

  std::vector<Entry> entries_;  // by bit
  std::map<std::vector<int32_t>, std::shared_ptr<Replay>> by_bits_;
  int64_t threshold_ = 0, rounds_ = 0;
  std::vector<int32_t> used_;

  std::mutex mutex_;
  Totals totals_;
  std::deque<Ran> recent_;
};

}  // namespace hvd
