// Takes one piece through its schedule, by MPI's point-to-point calls. It never waits.
#pragma once

#include "host/flow.h"
#include "host/mpi_calls.h"
#include "host/schedule.h"

namespace hvd {

// Memory that only grows, and keeps nothing when it does.
class Buffer {
 public:
  char* of_size(size_t bytes) {
    if (bytes > capacity_) memory_.reset(new char[(capacity_ = bytes) + Flow::kAlignment]);
    return memory_.get() + -reinterpret_cast<uintptr_t>(memory_.get()) % Flow::kAlignment;
  }

 private:
  std::unique_ptr<char[]> memory_;
  size_t capacity_ = 0;
};

struct Link {
  mpi::Handle comm;
  int tag;
  size_t message_bytes;  // longer messages are cut
};

class Exchange {
 public:
  struct Setup {
    const Flow* flow;
    const Schedule* schedule;
    Link link;
    Span piece;
    size_t share, shares;  // within a host, each rank takes its own share of the piece to the other hosts
    const char* input;     // the share's values, which only the first step reads
    char* data;            // where it works, and leaves the results
  };

  void begin(const Setup& setup);
  // Returns whether a step has ended.
  bool advance();
  bool is_done() const { return step_ == end_; }

 private:
  Span elements_of(Span parts) const;
  size_t wire_bytes(const Message& message) const;
  bool is_one_way(const Step& step, int peer) const;
  void begin_step();
  void end_step();
  void sum(const Step& step);

  Setup setup_{};
  size_t step_ = 0, end_ = 0;
  std::vector<mpi::Request> requests_;
  std::vector<char*> targets_, packed_;  // by message received: where its values go, and where its bit fields arrive
  std::vector<const void*> sources_;
  Buffer received_, bit_fields_;
};

}  // namespace hvd
