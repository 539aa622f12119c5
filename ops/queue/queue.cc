#include "queue/queue.h"

#include <sched.h>

#include <chrono>
#include <stdexcept>
#include <utility>

namespace hvd {
namespace {
using Lock = std::unique_lock<std::mutex>;
using Head = Slot::Head;
std::atomic<size_t> g_pending{0};
constexpr int64_t kWorthARound = 4 << 20;  // bytes

bool is_on_gpu(const Use& use) { return !use.rows.empty() && use.rows[0].device != kCpu; }
}  // namespace

void Queue::submit(const std::string& name, const std::shared_ptr<Use>& use) {
  use->submitted_at = now();
  for (const Row& row : use->rows) use->bytes += row.bytes;
  Lock lock(mutex_);
  // An operation that is still pending may have its callback submit a sequel.
  if (!closed_.empty() && std::this_thread::get_id() != coordinator_) throw std::runtime_error(closed_);
  if (use->bytes > 0) ++(use->step = step_)->open;
  auto& [key, slot] = *slots_.try_emplace(name).first;
  slot.name = &key;
  (slot.oldest ? slot.newest->next : slot.oldest) = use;
  slot.newest = use.get();
  use->slot = &slot;
  ++pending_;
  if (!use->in_background) ++g_pending;
}

void Queue::retract(Use& use) {
  Lock lock(mutex_);
  Slot& slot = *use.slot;
  if (use.step) --use.step->open;
  Use* previous = nullptr;
  std::shared_ptr<Use>* link = &slot.oldest;
  for (; link->get() != &use; link = &previous->next) previous = link->get();
  *link = std::move(use.next);
  if (slot.newest == &use) slot.newest = previous;
  if (!previous && slot.oldest && slot.oldest->ready) {
    make_due(slot);
    stir();
  }
  forget_if_unused(slot);
  --pending_;
  --g_pending;
}

void Queue::mark_ready(Use& use, std::string fault) {
  const double time = now();
  Lock lock(mutex_);
  use.ready = true;
  use.ready_at = time;
  if (use.step) use.step->last_ready_at.store(time, std::memory_order_relaxed);
  use.fault = std::move(fault);
  if (use.slot->oldest.get() != &use || !joins_bucket(*use.slot)) return;
  lock.unlock();
  stir();
}

void Queue::stir() {
  ++stirs_;
  news_.notify_one();
}

// Returns whether the coordinator must be woken: to start a round, or to time the bucket.
bool Queue::joins_bucket(Slot& slot) {
  const Use& use = *slot.oldest;
  if (latest_ && latest_ != &slot && use.ready_at - latest_at_ < lull_) {
    latest_->followers.came(latest_->head == Head::kFresh && latest_->followers.expected());
  }
  latest_ = &slot;
  latest_at_ = use.ready_at;
  latest_is_on_gpu_ = is_on_gpu(use);

  const bool first = fresh_.empty(), was_due = due_;
  if (first) opened_at_ = use.ready_at;
  slot.head = Head::kFresh;
  fresh_.push_back(&slot);
  fresh_bytes_ += use.bytes;
  // Only a stream of small tensors gets the whole cycle time: for larger ones, overlap matters more.
  deadline_ = std::min(opened_at_ + (fresh_bytes_ < kWorthARound ? cycle_ : lull_), latest_at_ + lull_);
  const bool keeps_a_gpu_busy = use.update && latest_is_on_gpu_ && use.bytes >= kWorthARound;
  due_ = due_ || !slot.followers.expected() || fresh_bytes_ >= threshold_ || keeps_a_gpu_busy;
  return first || due_ != was_due;
}

void Queue::make_due(Slot& slot) {
  slot.head = Head::kFresh;
  fresh_.push_back(&slot);
  due_ = true;
}

Queue::News Queue::await_news(double seconds) {
  const double start = now(), limit = start + seconds;
  Lock lock(mutex_);
  while (!due_ && !woken_ && !new_offers_ && misses_.empty()) {
    const double time = now();
    if (!fresh_.empty() && time >= deadline_) {
      if (latest_) latest_->followers.never_came();
      break;
    }
    if (time >= limit) break;
    const double until = fresh_.empty() ? limit : std::min(limit, deadline_);
    if (latest_is_on_gpu_ && time < latest_at_ + gpu_spin_ && (!fresh_.empty() || running_)) {
      spin_for_news(lock, std::min(until, latest_at_ + gpu_spin_));
    } else if (time < start + idle_spin_) {
      spin_for_news(lock, std::min(until, start + idle_spin_));
    } else {
      news_.wait_for(lock, std::chrono::duration<double>(std::min(until - time, 3600.0)));
    }
  }
  classify();
  return {new_offers_, std::exchange(woken_, false) || !misses_.empty()};
}

bool Queue::has_news() {
  Lock lock(mutex_);
  return due_ || woken_ || new_offers_ || !misses_.empty() || (!fresh_.empty() && now() >= deadline_);
}

void Queue::spin_for_news(Lock& lock, double until) {
  const uint32_t seen = stirs_;
  lock.unlock();
  while (stirs_ == seen && now() < until) sched_yield();
  while (!lock.try_lock()) sched_yield();
}

// Sorts the bucket into cache hits and misses.
void Queue::classify() {
  for (Slot* slot : fresh_) {
    const Use& use = *slot->oldest;
    if (slot->running && !slot->running->released) {
      slot->head = Head::kBehindRunning;
    } else if (slot->bit >= 0 && use.fault.empty() && std::string_view(use.signature) == slot->cached_signature) {
      offers_[slot->bit / 64] |= uint64_t(1) << slot->bit % 64;
      slot->head = Head::kOffered;
      ++offered_;
      new_offers_ = true;
    } else {
      misses_.push_back({*slot->name, std::string(use.signature), use.fault});
      slot->head = Head::kRequested;
      ++requested_;
    }
  }
  fresh_.clear();
  fresh_bytes_ = 0;
  due_ = false;
}

bool Queue::has_offers() {
  Lock lock(mutex_);
  return offered_ > 0;
}

bool Queue::has_work_waiting() {
  Lock lock(mutex_);
  return offered_ + requested_ > 0;
}

void Queue::add_offers(uint64_t* words, size_t count) {
  Lock lock(mutex_);
  for (size_t i = 0; i < std::min(count, offers_.size()); ++i) words[i] |= offers_[i];
  new_offers_ = false;
}

std::vector<Miss> Queue::misses() {
  Lock lock(mutex_);
  classify();
  return std::exchange(misses_, {});
}

void Queue::bind(const std::string& name, int bit) {
  Lock lock(mutex_);
  const auto found = slots_.find(name);
  if (found == slots_.end() || found->second.head != Head::kRequested || found->second.bit >= 0 || bit < 0) {
    throw std::logic_error("only a requested, uncached name can get a cache bit");
  }
  by_bit_.resize(std::max(by_bit_.size(), size_t(bit) + 1));
  offers_.resize((by_bit_.size() + 63) / 64);
  Slot& slot = found->second;
  slot.bit = bit;
  slot.cached_signature = slot.oldest->signature;
  by_bit_[bit] = &slot;
}

void Queue::unbind(int bit) {
  Lock lock(mutex_);
  if (size_t(bit) >= by_bit_.size() || !by_bit_[bit]) return;  // this rank took no part in that entry
  Slot& slot = *std::exchange(by_bit_[bit], nullptr);
  if (slot.head == Head::kOffered) {
    withdraw(slot);
    make_due(slot);
  }
  slot.bit = -1;
  forget_if_unused(slot);
}

void Queue::withdraw(Slot& slot) {
  offers_[slot.bit / 64] &= ~(uint64_t(1) << slot.bit % 64);
  --offered_;
}

std::shared_ptr<Use> Queue::pop(Slot* slot, Head expected) {
  if (!slot || slot->head != expected) throw std::logic_error("the ranks agreed on a use that this rank lacks");
  if (expected == Head::kOffered) withdraw(*slot);
  else --requested_;
  std::shared_ptr<Use> use = std::move(slot->oldest);
  coordinator_ = std::this_thread::get_id();
  if (use->in_background) ++g_pending;
  slot->oldest = std::move(use->next);
  slot->head = Head::kNotReady;
  if (slot->running) std::exchange(slot->running, nullptr)->slot = nullptr;
  if (is_on_gpu(*use)) use->slot = nullptr;
  else slot->running = use.get();
  if (slot->oldest && slot->oldest->ready) make_due(*slot);
  forget_if_unused(*slot);
  return use;
}

void Queue::forget_if_unused(Slot& slot) {
  if (slot.oldest || slot.running || slot.bit >= 0) return;
  if (latest_ == &slot) latest_ = nullptr;
  slots_.erase(slots_.find(*slot.name));
}

std::vector<std::shared_ptr<Use>> Queue::take(const std::vector<int32_t>& bits) {
  std::vector<std::shared_ptr<Use>> uses;
  uses.reserve(bits.size());
  Lock lock(mutex_);
  for (const int32_t bit : bits) {
    uses.push_back(pop(size_t(bit) < by_bit_.size() ? by_bit_[bit] : nullptr, Head::kOffered));
  }
  count_running(uses.size());
  return uses;
}

std::vector<std::shared_ptr<Use>> Queue::take(const std::vector<std::string>& names) {
  std::vector<std::shared_ptr<Use>> uses;
  uses.reserve(names.size());
  Lock lock(mutex_);
  for (const std::string& name : names) {
    const auto found = slots_.find(name);
    uses.push_back(pop(found == slots_.end() ? nullptr : &found->second, Head::kRequested));
  }
  count_running(uses.size());
  return uses;
}

void Queue::count_running(size_t uses) {
  moved_at_ = now();
  if (running_.fetch_add(uses) == 0) busy_since_ = moved_at_;
}

double Queue::busy_seconds() {
  Lock lock(mutex_);
  return busy_seconds_ + (running_ ? now() - busy_since_ : 0);
}

void Queue::free_names(const std::vector<std::shared_ptr<Use>>& uses) {
  Lock lock(mutex_);
  for (const auto& use : uses) {
    Slot* slot = std::exchange(use->slot, nullptr);
    if (!slot) continue;
    slot->running = nullptr;
    if (slot->head == Head::kBehindRunning) {
      make_due(*slot);
      stir();
    }
    forget_if_unused(*slot);
  }
}

void Queue::finished(size_t uses) {
  if (Lock lock(mutex_); uses && (running_ -= uses) == 0) busy_seconds_ += now() - busy_since_;
  pending_ -= uses;
  g_pending -= uses;
}

size_t Queue::pending_in_process() { return g_pending.load(); }

void Queue::end_step() {
  Lock lock(mutex_);
  step_ = std::make_shared<StepWait>(waited_ns_);
}

void Queue::wake() {
  Lock lock(mutex_);
  woken_ = true;
  stir();
}

void Queue::close(std::string reason) {
  Lock lock(mutex_);
  closed_ = std::move(reason);
}

void Queue::set_batching(double cycle_seconds, int64_t threshold) {
  Lock lock(mutex_);
  cycle_ = cycle_seconds;
  lull_ = std::max(cycle_ / 8, std::min(cycle_, 1e-3));
  threshold_ = cycle_seconds > 0 ? threshold : 0;
}

std::vector<Outstanding> Queue::outstanding() {
  std::vector<Outstanding> all;
  Lock lock(mutex_);
  const double time = now();
  for (const auto& [name, slot] : slots_) {
    if (const Use* use = slot.oldest.get()) {
      const double since = use->ready ? use->ready_at : use->submitted_at;
      const Use* awaited = use;
      while (awaited && !awaited->awaited()) awaited = awaited->next.get();
      all.push_back({name, std::string(use->signature), use->ready, time - since, awaited != nullptr});
    }
  }
  return all;
}

double Queue::longest_wait() {
  if (!pending()) return 0;
  Lock lock(mutex_);
  const double time = now();
  double longest = 0;
  for (const auto& [name, slot] : slots_) {
    if (slot.oldest && slot.oldest->ready) longest = std::max(longest, time - slot.oldest->ready_at);
  }
  return longest;
}

}  // namespace hvd
