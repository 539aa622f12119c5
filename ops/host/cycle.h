// The coordinator's native loop: it runs the last round's batches, waits for news from the queue, and holds the
// next round. It returns to Python only for a negotiation, or for a batch that has no plan yet.
#pragma once

#include <map>
#include <optional>

#include "host/job.h"
#include "host/replays.h"

namespace hvd {

class Cycle {
 public:
  struct Stage {
    std::shared_ptr<Window> window;  // or else MPI
    mpi::Handle comm;
  };
  struct Lateness {
    double earlier = 0;  // seconds that this rank kept others waiting, the last round aside
    uint64_t rounds = 0;
    double spent = 0, waited = 0;  // in the last round; `waited` is 0 if this rank had no work
  };
  using Words = std::vector<uint64_t>;

  Cycle(std::shared_ptr<Queue> queue, std::shared_ptr<Replays> replays, std::vector<Stage> stages)
      : queue_(std::move(queue)), replays_(std::move(replays)), stages_(std::move(stages)) {}

  // A sliced job runs one slice after each round, unless one of higher priority does. Any other runs in the
  // next flush. The ranks do both in step, as the rounds' results alone decide.
  void defer(Job job);
  void flush();
  void drain();
  bool has_deferred() const { return !jobs_.empty(); }

  // `offer` is the header followed by the standing bits. Both return the AND of all ranks' offers.
  std::optional<Words> advance(const Words& offer, size_t header_words, double patience, bool must_attend_rounds);
  Words round(Words offer, size_t header_words);

  Lateness lateness();

 private:
  void work_before_round();
  bool replay(const Words& agreed, size_t header_words);
  Words hold_round(Words offer, size_t header_words);

  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Replays> replays_;
  std::vector<Stage> stages_;
  std::vector<Job> jobs_;
  std::multimap<int64_t, Job, std::greater<>> sliced_;  // by priority, and then the oldest first
  bool slice_is_due_ = false;
  double eventful_at_ = 0;
  bool was_eventful_ = false;
  std::mutex lateness_mutex_;
  Lateness lateness_;
};

class HostReplay final : public Replay {
 public:
  explicit HostReplay(Plan plan) : plan_(std::make_shared<Plan>(std::move(plan))) {}
  void start(Cycle& cycle, std::shared_ptr<Transfer> transfer) override { cycle.defer({plan_, std::move(transfer)}); }
  bool fits_its_class() const override { return plan_->kind == Plan::Kind::kAllreduce; }

 private:
  std::shared_ptr<const Plan> plan_;
};

}  // namespace hvd
