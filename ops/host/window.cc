#include "host/window.h"

#include <sched.h>

namespace hvd {
namespace {
// Up to here one wait matters more than reading every peer's whole slot.
constexpr size_t kLatencyBoundBytes = 16 * 1024;
constexpr double kSecondsBetweenMoves = 1e-3;
}  // namespace

Window::Window(char* memory, size_t slot_bytes, int position, int size, double spin_seconds)
    : slot_bytes(slot_bytes),
      position(position),
      size(size),
      seats_(reinterpret_cast<Seat*>(memory)),
      slots_(memory + size * sizeof(Seat)),
      spin_seconds_(spin_seconds) {}

uint32_t Window::arrive() {
  Seat& own = seats_[position];
  own.core.store(sched_getcpu(), std::memory_order_relaxed);
  own.arrivals.store(++arrivals_);
  if (own.sleepers.load() != 0) futex_wake(own.arrivals);
  return arrivals_;
}

void Window::await(uint32_t ticket, bool streaming) {
  double spin_until = 0;
  for (int rank = 0; rank < size; ++rank) {
    Seat& seat = seats_[rank];
    for (uint32_t seen; int32_t((seen = seat.arrivals.load()) - ticket) < 0;) {  // the counters wrap
      if (spin_until == 0) spin_until = now() + spin_seconds_;
      const bool shares_core = seat.core.load(std::memory_order_relaxed) == sched_getcpu();
      if (shares_core && streaming && move_to_own_core()) continue;
      if (!shares_core && now() < spin_until) {
        relax();
        continue;
      }
      ++seat.sleepers;
      futex_wait(seat.arrivals, seen, 1.0);
      --seat.sleepers;
    }
  }
}

// Linux tends to keep threads that wake each other on one core, where they would take turns for the
// whole batch. The thread is only moved, not pinned.
bool Window::move_to_own_core() {
  const double time = now();
  if (spin_seconds_ == 0 || time < moved_at_ + kSecondsBetweenMoves) return false;
  moved_at_ = time;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return false;
  cpu_set_t vacant = allowed;
  for (int rank = 0; rank < size; ++rank) CPU_CLR(seats_[rank].core.load(std::memory_order_relaxed), &vacant);
  if (CPU_COUNT(&vacant) == 0 || sched_setaffinity(0, sizeof vacant, &vacant) != 0) return false;
  sched_setaffinity(0, sizeof allowed, &allowed);
  seats_[position].core.store(sched_getcpu(), std::memory_order_relaxed);
  return true;
}

bool Window::have_arrived(uint32_t ticket) const {
  return std::all_of(seats_, seats_ + size, [&](const Seat& seat) { return int32_t(seat.arrivals.load() - ticket) >= 0; });
}

void Window::doze(uint32_t ticket, double seconds) {
  for (int rank = 0; rank < size; ++rank) {
    Seat& seat = seats_[rank];
    const uint32_t seen = seat.arrivals.load();
    if (int32_t(seen - ticket) >= 0) continue;
    ++seat.sleepers;
    futex_wait(seat.arrivals, seen, seconds);
    --seat.sleepers;
    return;
  }
}

void Window::run(const Flow& flow, Span slice, Phases& phases) {
  const auto* stream = dynamic_cast<const Stream*>(&flow);
  const bool is_short = slice.count * flow.item <= std::min(kLatencyBoundBytes, slot_bytes);
  if (!flow.owners && is_short) everyone_sums_all(flow, slice, phases);
  else if (stream && size == 2) pair_trades_slots(*stream, slice, phases);
  else everyone_sums_a_part(flow, slice, phases);
}

void Window::everyone_sums_all(const Flow& flow, Span piece, Phases& phases) {
  Stopwatch watch;
  const size_t turn = next_turn();
  flow.pack(piece, {0, piece.count}, slot(position, turn));
  watch.lap(phases.pack);

  await(arrive());
  sources_.resize(size);
  for (int rank = 0; rank < size; ++rank) sources_[rank] = slot(rank, turn);
  alignas(64) char sums[kLatencyBoundBytes];
  flow.reduce(sums, sources_, piece.count, 1, std::nullopt);
  watch.lap(phases.reduce);
  flow.unpack(piece, {0, piece.count}, sums);
  flow.end(piece);
  watch.lap(phases.unpack);
}

// A rank adds its peer's piece from a slot and, in the same pass, puts its own next piece but one in its
// place. Each cache line then changes cores once for each piece rather than twice, which halves the
// time where the cores share no cache. Two pairs of slots are in play, so jitter costs nothing.
void Window::pair_trades_slots(const Stream& stream, Span slice, Phases& phases) {
  Stopwatch watch;
  const size_t each = slot_bytes / stream.item, turns[2] = {next_turn(), next_turn()};
  uint32_t tickets[2];
  for (size_t index : {0, 1}) {
    stream.pack(slice.clipped(slice.begin + index * each, each), slot(position, turns[index]));
    tickets[index] = arrive();
  }
  watch.lap(phases.pack);
  for (size_t index = 0; index * each < slice.count; ++index) {
    await(tickets[index % 2], slice.count > 4 * each);
    const Span piece = slice.clipped(slice.begin + index * each, each);
    char* traded = slot(int(position + 1 + index / 2) % 2, turns[index % 2]);
    trade_piece(stream, slice, piece, traded, 2 * each);
    tickets[index % 2] = arrive();
    watch.lap(phases.reduce);
    stream.end(piece);
    watch.lap(phases.unpack);
  }
}

void Window::trade_piece(const Stream& stream, Span slice, Span piece, char* traded, size_t distance) {
  const size_t item = stream.item;
  const Recipe& recipe = stream.recipe;
  const void* sources[2];
  stream.each(piece, [&](const char* input, char* output, size_t at, size_t count) {
    const Span next = slice.clipped(piece.begin + at + distance, count);
    char* theirs = traded + at * item;
    size_t done = 0;
    if (input && output && stream.packs_unchanged()) {
      stream.each(next, [&](const char* next_input, char*, size_t offset, size_t part) {
        if (!next_input || offset != done) return;
        char* place = theirs + done * item;
        sources[position] = input + done * item;
        sources[1 - position] = place;
        trade(output + done * item, sources, place, next_input, part, stream.wire, recipe.combiner, recipe.after);
        done += part;
      });
    }
    // What is cast, scaled or stood in for, and the end of the stream.
    alignas(64) char own[8192];
    for (size_t part; (part = std::min(sizeof own / item, count - done)) > 0; done += part) {
      if (output) {
        stream.pack({piece.begin + at + done, part}, own);
        sources[position] = own;
        sources[1 - position] = theirs + done * item;
        combine(own, sources, 2, part, stream.wire, recipe.combiner, recipe.after);
        convert(output + done * item_size(stream.type), stream.type, own, stream.wire, part, 1);
      }
      stream.pack(slice.clipped(next.begin + done, part), theirs + done * item);
    }
  });
}

// The traffic of a rank does not grow with their number. Three pieces are under way: in each turn a rank
// packs one, sums its part of the one before, and gathers the one before that, so it waits only once.
void Window::everyone_sums_a_part(const Flow& flow, Span slice, Phases& phases) {
  Stopwatch watch;
  sources_.resize(size);
  const size_t each = slot_bytes / flow.item - flow.slack(), pieces = (slice.count + each - 1) / each, first_turn = turn_;
  turn_ += pieces;
  const auto piece_at = [&](size_t index) { return slice.clipped(slice.begin + index * each, each); };
  const auto part_of = [&](size_t index, int rank) { return flow.part(piece_at(index), {size_t(rank), 1}, size); };
  const auto place = [&](int rank, size_t index, Span part) {
    return slot(rank, (first_turn + index) % kSlots) + part.begin * flow.item;
  };
  uint32_t ticket = 0;
  for (size_t index = 0; index <= pieces + flow.gathers; ++index) {
    if (index < pieces && flow.sums) {
      const Span all = flow.whole(piece_at(index));
      flow.pack(piece_at(index), all, place(position, index, all));
      watch.lap(phases.pack);
    }
    if (index >= 1) await(ticket, pieces > 1);
    if (index >= 1 && index <= pieces) {
      const Span own = part_of(index - 1, position);
      for (int rank = 0; rank < size; ++rank) sources_[rank] = place(rank, index - 1, own);
      if (flow.sums) flow.reduce(place(position, index - 1, own), sources_, own.count, 1, std::nullopt);
      flow.turn_around(piece_at(index - 1), place(position, index - 1, own));
    }
    watch.lap(phases.reduce);
    const bool gathering = index >= 2 && flow.gathers;
    for (int distance = 0; gathering && distance < size; ++distance) {
      const int rank = (position + distance) % size;  // not everyone starts with the same peer
      const Span theirs = part_of(index - 2, rank);
      flow.unpack(piece_at(index - 2), theirs, place(rank, index - 2, theirs));
    }
    ticket = arrive();
    if (gathering) flow.end(piece_at(index - 2));
    watch.lap(phases.unpack);
  }
}

}  // namespace hvd
