// The coordinator's native loop: it runs the last round's batches, waits for news from the queue, and holds the
// next round. It returns to Python only for a negotiation, or for a batch that has no plan.
#pragma once

#include <map>
#include <optional>

#include "host/job.h"
#include "host/replays.h"

namespace hvd {

class Cycle {
 public:
  struct Lateness {
    double earlier = 0;  // seconds that this rank kept others waiting, the last round aside
    uint64_t rounds = 0;
    double spent = 0, waited = 0;  // in the last round; `waited` is 0 if this rank had no work
  };
  using Words = std::vector<uint64_t>;

  // `pipeline` carries the batches between hosts. The rounds take `route`, which has another, or is null for one rank.
  Cycle(std::shared_ptr<Queue> queue, std::shared_ptr<Replays> replays, std::shared_ptr<Pipeline> pipeline,
        std::shared_ptr<Route> route)
      : queue_(std::move(queue)), replays_(std::move(replays)), pipeline_(std::move(pipeline)), route_(std::move(route)) {}

  // A sliced job starts one slice after each round, unless one of higher priority does. Any other starts before the
  // next round. The ranks do both in step, as the rounds' results alone decide.
  void defer(Job job);
  // Ends all that has started, and all that is not sliced.
  void flush();
  void drain();
  bool has_deferred() const { return !jobs_.empty() || !pipeline_->is_idle(); }

  // `offer` is the header followed by the standing bits. Both return the AND of all ranks' offers.
  std::optional<Words> advance(const Words& offer, size_t header_words, double patience, bool must_attend_rounds);
  Words round(Words offer, size_t header_words);

  Lateness lateness();

 private:
  void start_jobs();
  void work_before_round();
  Queue::News await_news(double seconds);
  bool replay(const Words& agreed, size_t header_words);
  Words hold_round(Words offer, size_t header_words);

  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Replays> replays_;
  std::shared_ptr<Pipeline> pipeline_;
  std::shared_ptr<Route> route_;
  std::vector<Job> jobs_;
  std::multimap<int64_t, Job, std::greater<>> sliced_;  // by priority, and then the oldest first
  bool slice_is_due_ = false;
  bool link_is_slow_ = false;  // for any rank, as of the last round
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
