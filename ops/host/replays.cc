#include "host/replays.h"

namespace hvd {
namespace {
constexpr size_t kMostBatches = 256, kRecentBatches = 6;
using Lock = std::lock_guard<std::mutex>;
}  // namespace

void Replays::remember(const std::vector<int32_t>& bits, const std::vector<Traits>& traits, std::shared_ptr<Replay> replay) {
  for (size_t index = 0; index < bits.size(); ++index) {
    entries_.resize(std::max(entries_.size(), size_t(bits[index]) + 1));
    Entry& entry = entries_[bits[index]];
    entry.is_known = true;
    entry.traits = traits.at(index);
    if (replay->fits_its_class()) entry.of_class = replay;
  }
  if (replay->fits_its_class()) return;
  if (by_bits_.size() >= kMostBatches) by_bits_.clear();
  by_bits_[bits] = std::move(replay);
}

void Replays::reset(int64_t fusion_threshold) {
  entries_.clear();
  by_bits_.clear();
  used_.clear();
  threshold_ = fusion_threshold;
}

bool Replays::find(const uint64_t* words, size_t count, std::vector<Batch>& batches) {
  if (!enabled) return false;
  std::vector<int32_t> bits;
  std::vector<Traits> traits;
  for (size_t word = 0; word < count; ++word) {
    for (uint64_t left = words[word]; left; left &= left - 1) {
      const size_t bit = 64 * word + __builtin_ctzll(left);
      if (bit >= entries_.size() || !entries_[bit].is_known) return false;
      bits.push_back(int32_t(bit));
      traits.push_back(entries_[bit].traits);
    }
  }
  for (std::vector<int32_t>& members : fuse(traits, threshold_)) {
    Batch batch{{}, traits[members[0]].priority, 0, entries_[bits[members[0]]].of_class};
    for (int32_t& member : members) {
      batch.bytes += traits[member].bytes;
      member = bits[member];
    }
    batch.bits = std::move(members);
    if (!batch.replay) {
      const auto found = by_bits_.find(batch.bits);
      if (found == by_bits_.end()) return false;
      batch.replay = found->second;
    }
    batches.push_back(std::move(batch));
  }
  if (!batches.empty()) note(batches);
  return true;
}

void Replays::note(const std::vector<Batch>& batches) {
  ++rounds_;
  const Lock lock(mutex_);
  for (const Batch& batch : batches) {
    for (const int32_t bit : batch.bits) {
      if (!std::exchange(entries_[bit].last_round, rounds_)) used_.push_back(bit);
    }
    ++(batch.replay->moves_tensors() ? totals_.batches : totals_.polls);
    totals_.entries += batch.bits.size();
    totals_.bytes += batch.bytes;
    recent_.push_back({batch.bits[0], batch.bits.size(), batch.bytes});
    if (recent_.size() > kRecentBatches) recent_.pop_front();
  }
}

std::vector<Replays::LastUse> Replays::take_last_uses() {
  std::vector<LastUse> uses;
  for (const int32_t bit : used_) uses.push_back({bit, std::exchange(entries_[bit].last_round, 0)});
  used_.clear();
  rounds_ = 0;
  const Lock lock(mutex_);
  recent_.clear();
  return uses;
}

Replays::Totals Replays::totals() {
  const Lock lock(mutex_);
  return totals_;
}

std::deque<Replays::Ran> Replays::recent() {
  const Lock lock(mutex_);
  return recent_;
}

}  // namespace hvd
