#include "host/cycle.h"

#include <cmath>
#include <cstring>

namespace hvd {
namespace {

// Between rounds in which nothing happens. It grows with the lull, so it adds little to any wait.
constexpr double kShortestPause = 100e-6, kLongestPause = 20e-3, kPauseShareOfLull = 1.0 / 8;

// The longest wait of the previous round rides on the AND: a rank clears the bits below its own
// wait, on a scale of eight bits for each doubling of the microseconds.
constexpr size_t kWaitWords = 4;
constexpr double kBitsPerDoubling = 8;

void append_wait(Cycle::Words& words, double seconds) {
  const long level = std::min(std::lround(kBitsPerDoubling * std::log2(1 + seconds * 1e6)), long(64 * kWaitWords - 1));
  for (long first = 0; first < long(64 * kWaitWords); first += 64) {
    words.push_back(level >= first + 64 ? 0 : ~uint64_t(0) << std::max(level - first, 0L));
  }
}

double pop_longest_wait(Cycle::Words& words) {
  size_t level = 0;
  const size_t start = words.size() - kWaitWords;
  for (size_t i = start; i < words.size(); ++i) level += words[i] ? __builtin_ctzll(words[i]) : 64;
  words.resize(start);
  return (std::exp2(double(level) / kBitsPerDoubling) - 1) * 1e-6;
}

// The AND of all ranks' words, in place.
class Conjunction final : public Flow {
 public:
  explicit Conjunction(Cycle::Words& words)
      : Flow({DType::kInt64, DType::kInt64, Combiner::kMin, 1, {}}), words_(words.data()) {
    count = words.size();
  }

  void pack(Span piece, Span part, char* to) const override { std::memcpy(to, at(piece, part), part.count * item); }
  void unpack(Span piece, Span part, const char* from) const override {
    std::memcpy(at(piece, part), from, part.count * item);
  }
  void reduce(void* to, const std::vector<const void*>& from, size_t elements, size_t,
              std::optional<size_t>) const override {
    for (size_t index = 0; index < elements; ++index) {
      uint64_t word = ~uint64_t(0);
      for (const void* source : from) word &= static_cast<const uint64_t*>(source)[index];
      static_cast<uint64_t*>(to)[index] = word;
    }
  }

 private:
  uint64_t* at(Span piece, Span part) const { return words_ + piece.begin + part.begin; }

  uint64_t* words_;
};

bool has_bits(const Cycle::Words& words, size_t header_words) {
  return std::any_of(words.begin() + header_words, words.end(), [](uint64_t word) { return word != 0; });
}

}  // namespace

void Cycle::defer(Job job) {
  if (job.is_sliced()) sliced_.emplace(job.priority(), std::move(job));
  else jobs_.push_back(std::move(job));
}

void Cycle::start_jobs() {
  for (Job& job : jobs_) job.advance();
  jobs_.clear();
}

void Cycle::flush() {
  start_jobs();
  pipeline_->drain();
}

// The round overlaps the pieces that are left. Starting it sooner would commit the link for longer, against
// whatever is more urgent.
void Cycle::work_before_round() {
  start_jobs();
  if (std::exchange(slice_is_due_, false) && !sliced_.empty() && sliced_.begin()->second.advance(link_is_slow_)) {
    sliced_.erase(sliced_.begin());
  }
  pipeline_->run_until([&] { return !pipeline_->has_backlog(); });
}

void Cycle::drain() {
  do {
    slice_is_due_ = true;
    work_before_round();
  } while (!sliced_.empty());
  pipeline_->drain();
}

Queue::News Cycle::await_news(double seconds) {
  if (pipeline_->is_idle()) return queue_->await_news(seconds);
  const double limit = now() + seconds;
  pipeline_->run_until([&] { return now() >= limit || queue_->has_news(); });
  return queue_->await_news(std::max(limit - now(), 0.0));
}

std::optional<Cycle::Words> Cycle::advance(const Words& offer, size_t header_words, double patience,
                                           bool must_attend_rounds) {
  for (;;) {
    work_before_round();
    const bool slicing = !sliced_.empty();
    // A rank with anything pending keeps holding rounds, or two that submit in opposite orders deadlock.
    double wait = patience;
    if (must_attend_rounds || queue_->has_offers()) {
      const double pause = std::clamp((now() - eventful_at_) * kPauseShareOfLull, kShortestPause, kLongestPause);
      wait = std::min(patience, was_eventful_ ? 0 : pause);
    }
    const Queue::News news = await_news(slicing ? 0 : wait);
    if (news.needs_python || !(slicing || must_attend_rounds || queue_->has_offers())) return std::nullopt;
    was_eventful_ = news.new_offers || slicing;
    Words agreed = hold_round(offer, header_words);
    if (replay(agreed, header_words)) continue;
    // Between two slices most rounds agree on nothing, and Python need not hear of those.
    const bool is_empty = header_words == 1 && agreed[0] != 0 && !has_bits(agreed, header_words);
    if (!slicing || !is_empty) return agreed;
  }
}

bool Cycle::replay(const Words& agreed, size_t header_words) {
  std::vector<Replays::Batch> batches;
  const bool is_quiet = header_words == 1 && agreed[0] != 0;
  if (!is_quiet || !replays_->find(agreed.data() + 1, agreed.size() - 1, batches)) return false;
  for (const Replays::Batch& batch : batches) {
    auto transfer = std::make_shared<Transfer>(queue_, queue_->take(batch.bits));
    transfer->priority = batch.priority;
    transfer->batch_bytes = batch.bytes;
    batch.replay->start(*this, std::move(transfer));
  }
  return true;
}

Cycle::Words Cycle::round(Words offer, size_t header_words) {
  work_before_round();
  was_eventful_ = true;
  return hold_round(std::move(offer), header_words);
}

Cycle::Words Cycle::hold_round(Words offer, size_t header_words) {
  queue_->add_offers(offer.data() + header_words, offer.size() - header_words);
  const bool has_work = queue_->has_work_waiting();
  append_wait(offer, lateness_.waited);
  offer.push_back(!pipeline_->is_slow());
  const double start = now();
  if (Phases phases; route_) route_->run(Conjunction(offer), {0, offer.size()}, phases, pipeline_.get());
  link_is_slow_ = offer.back() == 0;
  offer.pop_back();
  const double end = now(), longest_before = pop_longest_wait(offer);
  was_eventful_ |= has_bits(offer, header_words);
  was_eventful_ |= offer[0] == 0;  // some rank has news, so a negotiation follows
  if (was_eventful_) eventful_at_ = end;
  slice_is_due_ = true;

  // The scale is coarse, so a rank within one step of the longest wait counts as punctual.
  const double late = longest_before > lateness_.spent * 1.1 ? longest_before - lateness_.spent : 0;
  const std::lock_guard<std::mutex> lock(lateness_mutex_);
  lateness_ = {lateness_.earlier + late, lateness_.rounds + 1, end - start, has_work ? end - start : 0};
  return offer;
}

Cycle::Lateness Cycle::lateness() {
  const std::lock_guard<std::mutex> lock(lateness_mutex_);
  return lateness_;
}

}  // namespace hvd
