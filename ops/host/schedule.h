// Who sends what to whom, for one piece. A schedule is a pure function of the tiers and the piece's size.
//
// The tree in which the values are added depends on the tiers alone: not on the size, nor on where in the piece
// an element lies. Timing decides which tensors share a piece, so only then do two runs give the same bits.
// A ring cannot promise that, as each part of a piece starts at another rank.
//
// The last tier halves recursively: in each level a rank gives half of what it holds to a partner, and sums the other
// half. Once little is left, the partners swap and sum all of it, which is recursive doubling. The sums then
// return by the same way. Any number of ranks is split into blocks whose sizes are powers of two, and each
// block adds its sums to the next larger one's. Tiers of 3, 5, 6 and 7 ranks, and all tiers above the last,
// take one level in which each rank talks to every other.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "queue/use.h"

namespace hvd {

struct Tier {
  std::vector<int> peers;
  size_t position;
  // Above the last tier, only the first `owners` peers get a part, and other ranks' tiers may have up to `most_peers`.
  size_t owners, most_peers;
};

// How many ranks' values an element sums: at most `first` as a rank enters the tiers, and `all` in the end.
struct Summands {
  size_t first, all;
};

struct Message {
  int peer;
  Span parts;
  size_t summands;  // of each element, at most
};

// It ends when all of its messages have.
struct Step {
  std::vector<Message> sends, receives;
  // If it sums, what it receives is added to these parts, in order, with the rank's own values at `place`.
  // Otherwise it replaces them.
  Span summed{0, 0};
  size_t place = 0;
  size_t summands = 0;          // of the rank's own values
  std::optional<size_t> total;  // of the result, unless that has them all
};

struct Schedule {
  size_t parts = 1;
  std::vector<Step> steps;
  // Before this step, the rank has the whole sums of `own`. Later steps only spread results.
  size_t turn = 0;
  Span own{0, 0};
};

// How many of the last tier's levels halve, for a piece of so many bytes.
size_t halving_levels(const std::vector<Tier>& tiers, size_t bytes);
Schedule allreduce_schedule(const std::vector<Tier>& tiers, Summands summands, size_t halving);
// An allreduce in which each rank has one part to itself at the turn. All peers must be owners.
Schedule sharing_schedule(const std::vector<Tier>& tiers, Summands summands);
// For each part of a last tier of that size in a sharing schedule, the position that has it.
std::vector<size_t> owners_of_parts(size_t size);
Schedule broadcast_schedule(const Tier& tier, size_t root, bool is_long);

}  // namespace hvd
