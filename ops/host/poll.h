// A poll that ends without Python if its result is the one that its caller foresaw. backends/poll.py has the rest.
#pragma once

#include "host/cycle.h"

namespace hvd {

// A rank's terms of a poll, the sums that it expects, and the numbers that would follow from those.
class Forecast {
 public:
  Forecast(std::vector<double> own, std::vector<double> sums, std::shared_ptr<Numbers> numbers, std::vector<double> values)
      : terms(std::move(own)), sums_(std::move(sums)), numbers_(std::move(numbers)), values_(std::move(values)) {}

  // If these are the expected sums, and it has not been withdrawn, it gives the numbers and returns true.
  bool comes_true(const std::vector<double>& sums) {
    if (sums != sums_ || !close(State::kTrue)) return false;
    numbers_->give(std::move(values_));
    return true;
  }
  // Any thread. Returns false if it is too late.
  bool withdraw() { return close(State::kWithdrawn) || !has_come_true(); }
  bool has_come_true() const { return state_ == State::kTrue; }

  const std::vector<double> terms;

 private:
  enum class State { kOpen, kTrue, kWithdrawn };

  bool close(State end) {
    State open = State::kOpen;
    return state_.compare_exchange_strong(open, end);
  }

  const std::vector<double> sums_;
  const std::shared_ptr<Numbers> numbers_;
  std::vector<double> values_;
  std::atomic<State> state_{State::kOpen};
};

// It makes the same exchanges as Python would, so the ranks need not agree on who replays or who has a forecast.
class PollReplay final : public Replay {
 public:
  // Ends any poll that no forecast has. The sums are empty if they are yet to be made.
  using Conclude = std::function<void(const std::shared_ptr<Transfer>&, const std::vector<double>& sums)>;

  PollReplay(std::shared_ptr<Route> route, Conclude conclude) : route_(std::move(route)), conclude_(std::move(conclude)) {}

  void start(Cycle& cycle, std::shared_ptr<Transfer> transfer) override {
    cycle.flush();
    const std::shared_ptr<Forecast> forecast = transfer->uses.at(0)->forecast;
    if (!forecast) return conclude_(transfer, {});
    const std::vector<double> sums = summed(forecast->terms);
    if (forecast->comes_true(sums)) transfer->finish("");
    else conclude_(transfer, sums);
  }
  bool may_wait() const override { return true; }
  bool moves_tensors() const override { return false; }

 private:
  std::vector<double> summed(std::vector<double> terms) const {
    char* const memory = reinterpret_cast<char*>(terms.data());
    const std::vector<Row> rows{{memory, memory, int64_t(terms.size() * sizeof(double)), DType::kFloat64, kCpu}};
    const Stream stream(rows, {DType::kFloat64, DType::kFloat64, Combiner::kSum, 1, {}});
    Phases phases;
    route_->run(stream, {0, stream.count}, phases);
    return terms;
  }

  const std::shared_ptr<Route> route_;
  const Conclude conclude_;
};

}  // namespace hvd
