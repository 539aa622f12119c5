#include "host/schedule.h"

namespace hvd {
namespace {

// Up to here, sending it whole costs less than the two messages that halving takes.
constexpr size_t kLatencyBoundBytes = 32 * 1024;
constexpr size_t kLargestDirectTier = 7, kLongestChain = 8;
// A block's sums go to a larger block's ranks so many levels above its own top. More levels would spread
// the extra bytes over more ranks, but in more messages.
constexpr size_t kJoiningLevels = 3;

size_t floor_log2(size_t number) { return 63 - __builtin_clzll(number); }
size_t power(size_t level) { return size_t(1) << level; }
bool is_direct(size_t size) { return size <= kLargestDirectTier && (size == 1 || size != power(floor_log2(size))); }
size_t levels_of(size_t size) { return is_direct(size) ? 1 : floor_log2(size); }
size_t slots_of(size_t size) { return is_direct(size) ? size : power(floor_log2(size)); }

// The largest block has a slot for each rank. These are the slots that a rank of any block holds after so many halvings.
Span slots_held(size_t index, size_t halvings, size_t slots) {
  Span held{0, slots};
  for (size_t level = 0; level < halvings; ++level) {
    held.count /= 2;
    held.begin += (index >> level & 1) * held.count;
  }
  return held;
}

// Halving takes an index's bits from the lowest, so the index of a slot's holder is the slot's bits reversed.
size_t holder_of(size_t slot, size_t slots) { return slots_held(slot, floor_log2(slots), slots).begin; }

class Builder {
 public:
  Builder(const std::vector<Tier>& tiers, Summands summands, size_t halving, bool shares)
      : tier_(tiers.back()),
        size_(tier_.peers.size()),
        slots_(slots_of(size_)),
        halving_(halving),
        total_(summands.all),
        summands_(summands.first) {
    schedule_.parts = shares ? size_ : slots_;
    for (size_t index = 0; index + 1 < tiers.size(); ++index) schedule_.parts *= tiers[index].owners;
    held_ = {0, schedule_.parts};
    for (size_t index = 0; index + 1 < tiers.size(); ++index) direct_level(tiers[index], tiers[index].owners);
    if (is_direct(size_)) {
      direct_level(tier_, halving ? size_ : 0);
      schedule_.steps.back().total.reset();
    } else {
      blocks(shares);
    }
    schedule_.turn = schedule_.steps.size();
    schedule_.own = held_;
    schedule_.steps.insert(schedule_.steps.end(), back_.rbegin(), back_.rend());
  }

  Schedule take() { return std::move(schedule_); }

 private:
  // With no owners, every peer sums all.
  void direct_level(const Tier& tier, size_t owners) {
    const auto part_of = [&, all = held_](size_t position) {
      if (!owners) return all;
      return position < owners ? Span{all.begin + position * all.count / owners, all.count / owners} : Span{0, 0};
    };
    const size_t size = tier.peers.size();
    Step step, back;
    for (size_t distance = 1; distance < size; ++distance) {
      const size_t other = (tier.position + distance) % size;  // not everyone starts with the same peer
      add(step.sends, {tier.peers[other], part_of(other), summands_});
      if (!owners) continue;
      add(back.sends, {tier.peers[other], part_of(tier.position), total_});
      add(back.receives, {tier.peers[other], part_of(other), total_});
    }
    step.summed = held_ = part_of(tier.position);
    for (size_t other = 0; other < size; ++other) {
      if (other != tier.position) add(step.receives, {tier.peers[other], held_, summands_});
    }
    step.place = tier.position;
    step.summands = summands_;
    step.total = summands_ *= tier.most_peers;
    append(std::move(step), std::move(back));
  }

  void blocks(bool shares) {
    // This rank's block, and the next larger one.
    size_t start = 0, top = floor_log2(size_), larger_top = 0;
    while (tier_.position >= start + power(top)) {
      start += power(top);
      larger_top = std::exchange(top, floor_log2(size_ - start));
    }
    const size_t index = tier_.position - start, rest = size_ - start - power(top);
    const size_t rest_top = rest ? floor_log2(rest) : 0, joining = std::min(rest_top + kJoiningLevels, top);
    const Span all = held_;
    const auto parts = [&](size_t of, size_t level) {
      const Span slots = slots_held(of, std::min(level, halving_), slots_);
      const size_t first = slots.begin * all.count / slots_;
      return Span{all.begin + first, (slots.begin + slots.count) * all.count / slots_ - first};
    };
    const auto summands = [&](size_t of, size_t level) {
      return summands_ * (power(level) + (level >= joining && of < power(level) ? rest : 0));
    };

    for (size_t level = 0; level <= top; ++level) {
      if (rest && level == joining && index < power(level)) {
        const int peer = tier_.peers[start + power(top) + index % power(rest_top)];
        Step back;
        if (index < power(std::max(rest_top, halving_))) back.sends = {{peer, parts(index, level), total_}};
        const Span own = parts(index, level);
        append({{}, {{peer, own, summands_ * rest}}, own, 0, summands_ * power(level), summands(index, level)}, back);
      }
      if (level == top) break;
      const size_t partner = index ^ power(level);
      const int peer = tier_.peers[start + partner];
      const Span kept = parts(index, level + 1), given = parts(partner, level + 1);
      Step back;
      if (level < halving_) back = {{{peer, kept, total_}}, {{peer, given, total_}}};
      const size_t own = summands(index, level), theirs = summands(partner, level);
      append({{{peer, given, own}}, {{peer, kept, theirs}}, kept, index > partner, own, own + theirs}, back);
    }

    if (start == 0) {
      schedule_.steps.back().total.reset();
      held_ = parts(index, top);
    } else {
      const size_t level = std::min(top + kJoiningLevels, larger_top);
      Step step, back;
      for (size_t other = index; other < power(level); other += power(top)) {
        const int peer = tier_.peers[start - power(larger_top) + other];
        step.sends.push_back({peer, parts(other, level), summands_ * (size_ - start)});
        if (other < power(std::max(top, halving_))) back.receives.push_back({peer, parts(other, level), total_});
      }
      append(std::move(step), std::move(back));
      held_ = {0, 0};
    }
    if (shares) hand_over(all);
  }

  // Some slots have a second part, which belongs to a rank outside the largest block.
  void hand_over(Span all) {
    const std::vector<size_t> owners = owners_of_parts(size_);
    if (held_.count == 2) {
      const Message second{tier_.peers[owners[held_.begin - all.begin + 1]], {held_.begin + 1, 1}, total_};
      append({{second}, {}}, {{}, {second}});
      held_.count = 1;
    } else if (held_.count == 0) {
      const size_t part = std::find(owners.begin(), owners.end(), tier_.position) - owners.begin();
      held_ = {all.begin + part, 1};
      const Message own{tier_.peers[owners[part - 1]], held_, total_};
      append({{}, {own}}, {{own}, {}});
    }
  }

  static void add(std::vector<Message>& messages, Message message) {
    if (message.parts.count) messages.push_back(message);
  }

  void append(Step step, Step back) {
    schedule_.steps.push_back(std::move(step));
    if (!back.sends.empty() || !back.receives.empty()) back_.push_back(std::move(back));
  }

  const Tier& tier_;  // the last
  const size_t size_, slots_, halving_, total_;
  size_t summands_;  // of what a rank enters the next tier with
  Span held_{};
  Schedule schedule_;
  std::vector<Step> back_;  // for the way back, the last first
};

}  // namespace

size_t halving_levels(const std::vector<Tier>& tiers, size_t bytes) {
  for (size_t index = 0; index + 1 < tiers.size(); ++index) bytes /= tiers[index].owners;
  const size_t size = tiers.back().peers.size();
  if (is_direct(size)) return bytes * (size - 1) > kLatencyBoundBytes;
  size_t levels = 0;
  while (levels < levels_of(size) && bytes >> levels > kLatencyBoundBytes) ++levels;
  return levels;
}

Schedule allreduce_schedule(const std::vector<Tier>& tiers, Summands summands, size_t halving) {
  return Builder(tiers, summands, halving, false).take();
}

Schedule sharing_schedule(const std::vector<Tier>& tiers, Summands summands) {
  return Builder(tiers, summands, levels_of(tiers.back().peers.size()), true).take();
}

std::vector<size_t> owners_of_parts(size_t size) {
  const size_t slots = slots_of(size);
  std::vector<size_t> owners;
  for (size_t slot = 0, outsider = slots; slot < slots; ++slot) {
    owners.push_back(is_direct(size) ? slot : holder_of(slot, slots));
    if (owners.size() < (slot + 1) * size / slots) owners.push_back(outsider++);
  }
  return owners;
}

// Down a chain, every link carries the bytes once. A tree's ranks send them twice, but it is not so deep.
Schedule broadcast_schedule(const Tier& tier, size_t root, bool is_long) {
  const size_t size = tier.peers.size(), own = (tier.position + size - root) % size;
  const size_t children = is_long && size <= kLongestChain ? 1 : 2;
  const auto message = [&](size_t node) { return Message{tier.peers[(node + root) % size], {0, 1}, 1}; };
  Schedule schedule;
  if (own) schedule.steps.push_back({{}, {message((own - 1) / children)}});
  Step onward;
  for (size_t child = own * children + 1; child <= own * children + children && child < size; ++child) {
    onward.sends.push_back(message(child));
  }
  if (!onward.sends.empty()) schedule.steps.push_back(onward);
  return schedule;
}

}  // namespace hvd
