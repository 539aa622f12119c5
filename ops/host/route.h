// The way of a flow among the members of a process set: through one window if they share a host, and otherwise
// in pieces through a pipeline, by a schedule.
#pragma once

#include <array>
#include <map>

#include "host/pipeline.h"

namespace hvd {

class Route {
 public:
  struct Network {
    std::shared_ptr<Pipeline> pipeline;
    Link link;                // the pieces take turns with the tags from this one on
    std::vector<Tier> tiers;  // of MPI; none if all members share the window
    size_t piece_bytes;       // of a share
    Summands summands;
  };
  struct Host {
    std::vector<std::shared_ptr<Window>> windows;  // none, one for everything, or one to sum and one to gather
    size_t owners;                                 // how many ranks of every host take a share to the others
  };

  static constexpr int kTags = 64;

  Route(Network network, Host host) : network_(std::move(network)), host_(std::move(host)) {}

  // Calls `then` when the slice is done, which may be at once. The flow and the phases must last until then.
  void start(const Flow& flow, Span slice, Phases& phases, std::function<void()> then);
  // Returns when it is done. `beside` runs meanwhile, or to its end first.
  void run(const Flow& flow, Span slice, Phases& phases, Pipeline* beside = nullptr);

 private:
  Passage passage_of(const Flow& flow, Span piece);
  const Schedule& schedule_of(const Flow& flow, size_t bytes);

  const Network network_;
  const Host host_;
  std::map<std::array<size_t, 3>, Schedule> schedules_;
  size_t pieces_ = 0;
};

}  // namespace hvd
