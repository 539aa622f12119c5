// Shared memory among the ranks of one host. Each rank has a counter of arrivals and a ring of
// slots. All ranks make the same sequence of calls, so tickets and turns agree.
#pragma once

#include "host/stream.h"

namespace hvd {

class Window {
 public:
  // A rank is at most two turns ahead of its reading, and a peer at most two behind.
  static constexpr size_t kSlots = 4;

  static size_t bytes_needed(size_t slot_bytes, int size) { return size * (sizeof(Seat) + kSlots * slot_bytes); }
  // The memory must start out zeroed.
  Window(char* memory, size_t slot_bytes, int position, int size, double spin_seconds);

  // Publishes all that this rank has written. Returns a ticket to await.
  uint32_t arrive();
  void await(uint32_t ticket, bool streaming = false);
  // For a caller that has other things to look after.
  struct Arrival {
    Window* window = nullptr;
    uint32_t ticket = 0;
  };
  bool have_arrived(uint32_t ticket) const;
  void doze(uint32_t ticket, double seconds);

  size_t next_turn() { return turn_++ % kSlots; }
  char* slot(int rank, size_t turn) const { return slots_ + (rank * kSlots + turn) * slot_bytes; }

  void run(const Flow& flow, Span slice, Phases& phases);

  const size_t slot_bytes;
  const int position, size;

 private:
  struct alignas(128) Seat {
    std::atomic<uint32_t> arrivals, sleepers;
    std::atomic<int> core;  // at the last arrival
  };

  bool move_to_own_core();
  void everyone_sums_all(const Flow& flow, Span piece, Phases& phases);
  void pair_trades_slots(const Stream& stream, Span slice, Phases& phases);
  void trade_piece(const Stream& stream, Span slice, Span piece, char* traded, size_t distance);
  void everyone_sums_a_part(const Flow& flow, Span slice, Phases& phases);

  Seat* seats_;
  char* slots_;
  double spin_seconds_;
  std::vector<const void*> sources_;
  uint32_t arrivals_ = 0;
  size_t turn_ = 0;
  double moved_at_ = 0;
};

}  // namespace hvd
