#include "host/pipeline.h"

namespace hvd {
namespace {

// More would fall out of the cache, and one piece's short messages would queue behind the others' long ones.
constexpr size_t kPiecesInFlight = 3;
// MPI cannot wake a thread, so a rank that waits naps. Each step of a piece may be late by a nap, which other pieces
// make up for while that is a small share of the piece's age. Where only short naps fit, the link is so fast that
// they cost speed, and the rank yields instead.
constexpr double kNapsShareOfAge = 0.4, kShortestNap = 500e-6, kLongestNap = 2e-3;
// A lone piece has no others to fill the link, and may be waiting for a rank that is late.
constexpr double kLoneNapShareOfAge = 1.0 / 32, kLoneSpin = 1500e-6;

}  // namespace

Pipeline::Pipeline() : pieces_(kPiecesInFlight) {}

void Pipeline::add(const Flow& flow, const Passage& passage, Phases& phases, std::function<void()> then) {
  waiting_.push_back({&flow, passage, &phases, std::move(then)});
}

void Pipeline::run_until(const std::function<bool()>& holds, Pipeline* beside) {
  for (int in_vain = 0; !is_idle() && !holds();) {
    const bool moved = advance() | (beside && beside->advance());
    in_vain = moved ? 0 : in_vain + int(active_);
    if (in_vain < mpi::kCallsBetweenSleeps) continue;
    rest(beside);
    in_vain = 0;
  }
}

bool Pipeline::advance() {
  bool moved = false;
  if (!waiting_.empty() && active_ < pieces_.size() && (!active_ || at(active_ - 1).state != Piece::State::kSumming)) {
    start_next();
    moved = true;
  }
  if (!active_) return moved;
  if (Piece& newest = at(active_ - 1); newest.state == Piece::State::kSumming) {
    moved |= summing_.advance();
    if (summing_.is_done()) begin_exchange(newest, newest.data);
  }
  for (size_t index = 0; index < active_; ++index) {
    if (at(index).state == Piece::State::kExchanging) moved |= at(index).exchange.advance();
  }
  watch_.lap(at(0).order.phases->reduce);
  return end_oldest() | moved;
}

void Pipeline::start_next() {
  if (!active_) watch_ = {};
  Piece& piece = at(active_++);
  piece.order = std::move(waiting_.front());
  waiting_.pop_front();
  piece.started_at = now();
  const Flow& flow = *piece.order.flow;
  const Passage& passage = piece.order.passage;
  if (Window* window = passage.summing) {
    const size_t share = size_t(window->position);
    const size_t count = share < passage.shares ? flow.part(passage.piece, {share, 1}, passage.shares).count : 0;
    piece.data = piece.buffer.of_size(count * flow.item);
    if (!passage.has_values) return begin_exchange(piece, piece.data);
    summing_.begin({&flow, window, true, passage.piece, passage.shares, passage.summands, piece.data});
    piece.state = Piece::State::kSumming;
    return;
  }
  const Span whole = flow.whole(passage.piece);
  auto [input, output] = flow.memory_of(passage.piece);
  piece.data = output ? output : piece.buffer.of_size(whole.count * flow.item);
  // Larger hosts' sums are divided to fit, and the values of a rank that is alone must match them.
  const bool is_divided = flow.headroom(passage.summands) != 1;
  if (!input || is_divided || flow.root) {  // a broadcast sums nothing, so its root would not fill the output
    input = piece.data;
    if (passage.has_values) flow.pack(passage.piece, whole, piece.data);
    if (passage.has_values && is_divided) flow.reduce(piece.data, {input}, whole.count, 1, passage.summands);
  }
  watch_.lap(piece.order.phases->pack);
  begin_exchange(piece, input);
}

void Pipeline::begin_exchange(Piece& piece, const char* input) {
  const Passage& passage = piece.order.passage;
  const size_t share = passage.summing ? size_t(passage.summing->position) : 0;
  piece.state = Piece::State::kExchanging;
  if (share < passage.shares) {
    piece.exchange.begin(
        {piece.order.flow, passage.schedule, passage.link, passage.piece, share, passage.shares, input, piece.data});
  }
}

bool Pipeline::end_oldest() {
  Piece& piece = at(0);
  if (piece.state == Piece::State::kSumming || !piece.exchange.is_done()) return false;
  const Flow& flow = *piece.order.flow;
  const Passage& passage = piece.order.passage;
  if (flow.gathers && passage.gathering) {
    if (std::exchange(piece.state, Piece::State::kGathering) != Piece::State::kGathering) {
      gathering_.begin({&flow, passage.gathering, false, passage.piece, passage.shares, passage.summands, piece.data});
    }
    const bool moved = gathering_.advance();
    watch_.lap(piece.order.phases->unpack);
    if (!gathering_.is_done()) return moved;
  } else if (flow.gathers) {
    flow.unpack(passage.piece, flow.whole(passage.piece), piece.data);
  }
  flow.end(passage.piece);
  watch_.lap(piece.order.phases->unpack);
  if (!is_lone()) nap_ = nap_for_oldest();
  oldest_ = (oldest_ + 1) % pieces_.size();
  --active_;
  if (const auto then = std::exchange(piece.order.then, nullptr)) then();
  return true;
}

void Pipeline::rest(Pipeline* beside) {
  const bool streams = beside && beside->active_;
  const double seconds = (streams ? beside : this)->nap_seconds();
  Window::Arrival arrival = awaited();
  if (!arrival.window && streams) arrival = beside->awaited();
  if (seconds == 0) sched_yield();
  else if (arrival.window) arrival.window->doze(arrival.ticket, seconds);
  else sleep_for(seconds);
}

double Pipeline::nap_seconds() {
  if (!is_lone()) return std::max(nap_, nap_for_oldest());
  const double age = now() - at(0).started_at;
  return age > kLoneSpin ? std::min(age * kLoneNapShareOfAge, kLongestNap / 2) : 0;
}

double Pipeline::nap_for_oldest() {
  const size_t steps = std::max<size_t>(at(0).order.passage.schedule->steps.size(), 2);
  const double seconds = (now() - at(0).started_at) * kNapsShareOfAge / double(steps);
  return seconds >= kShortestNap ? std::min(seconds, kLongestNap) : 0;
}

Window::Arrival Pipeline::awaited() {
  if (at(0).state == Piece::State::kGathering) return gathering_.awaited();
  return at(active_ - 1).state == Piece::State::kSumming ? summing_.awaited() : Window::Arrival{};
}

}  // namespace hvd
