// Keeps several pieces on the network at once, so that it has work while one is packed or summed, and while the
// ranks hold a round. Pieces start and end in the order in which they were added, which is the same on all ranks.
// One thread uses it. Bytes move only while that thread runs it, so it must be drained before any other wait.
#pragma once

#include <deque>
#include <functional>

#include "host/exchange.h"
#include "host/host_stage.h"

namespace hvd {

// What a route has decided for a piece.
struct Passage {
  Span piece;
  const Schedule* schedule;
  Link link;
  Window *summing, *gathering;  // null for a rank that is alone on its host
  size_t shares, summands;      // see HostStage
  bool has_values;              // to bring into the exchange
};

class Pipeline {
 public:
  Pipeline();

  // `then` is called once the piece has ended, and may own the flow and the phases.
  void add(const Flow& flow, const Passage& passage, Phases& phases, std::function<void()> then);
  bool is_idle() const { return active_ == 0 && waiting_.empty(); }
  // Whether the pieces that have not started will keep the network busy for the length of a round.
  bool has_backlog() const { return waiting_.size() > (is_slow() ? 1 : pieces_.size()); }
  // Whether its pieces have lately taken so long that it naps.
  bool is_slow() const { return nap_ > 0; }

  // These also return once it is idle. `beside` runs meanwhile.
  void run_until(const std::function<bool()>& holds, Pipeline* beside = nullptr);
  void drain(Pipeline* beside = nullptr) { run_until([] { return false; }, beside); }

 private:
  struct Order {
    const Flow* flow;
    Passage passage;
    Phases* phases;
    std::function<void()> then;
  };
  struct Piece {
    enum class State { kSumming, kExchanging, kGathering };

    Order order;
    State state;
    double started_at;
    char* data;
    Buffer buffer;
    Exchange exchange;
  };

  Piece& at(size_t index) { return pieces_[(oldest_ + index) % pieces_.size()]; }
  bool advance();
  void start_next();
  void begin_exchange(Piece& piece, const char* input);
  bool end_oldest();
  void rest(Pipeline* beside);
  double nap_seconds();
  double nap_for_oldest();
  bool is_lone() const { return active_ == 1 && waiting_.empty(); }
  Window::Arrival awaited();

  std::deque<Order> waiting_;
  std::vector<Piece> pieces_;
  size_t oldest_ = 0, active_ = 0;
  HostStage summing_, gathering_;  // of the newest piece, and of the oldest
  Stopwatch watch_;
  double nap_ = 0;  // for the piece that ended last
};

}  // namespace hvd
