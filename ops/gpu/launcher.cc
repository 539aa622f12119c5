#include "gpu/launcher.h"

#include <algorithm>
#include <tuple>

namespace hvd::gpu {
namespace {
using Lock = std::unique_lock<std::mutex>;

bool inputs_overlap(const Transfer& first, const Transfer& second) {
  std::vector<std::tuple<int64_t, int64_t, bool>> spans;  // start, end, and whether it is the second's
  for (const Transfer* transfer : {&first, &second}) {
    for (const Row& row : transfer->rows) {
      const auto start = int64_t(row.input);
      if (start && row.bytes) spans.emplace_back(start, start + row.bytes, transfer == &second);
    }
  }
  std::sort(spans.begin(), spans.end());
  int64_t reached[2] = {};
  for (const auto& [start, end, side] : spans) {
    if (start < reached[!side]) return true;
    reached[side] = std::max(reached[side], end);
  }
  return false;
}
}  // namespace

std::shared_ptr<Rings> Launcher::add_rings(int64_t process_set,
                                           const std::vector<std::vector<std::shared_ptr<Lane>>>& lanes) {
  if (thread_) thread_->drain();  // it reads the list when it settles
  const auto rings = rings_.emplace_back(std::make_shared<Rings>());
  rings->process_set = process_set;
  for (const auto& own : lanes) rings->all.emplace_back().lanes = own;
  return rings;
}

void Launcher::remove_rings(const std::shared_ptr<Rings>& rings) {
  for (Ring& ring : rings->all) ring.watcher.stop();
  rings->all.clear();
  rings_.erase(std::remove(rings_.begin(), rings_.end(), rings), rings_.end());
  for (auto& [device, turn] : turns_) turn.stream = nullptr;  // a new stream may get an old one's address
}

void Launcher::launch_on_a_thread() {
  if (!thread_) thread_.emplace();
}

void Launcher::settle() {
  if (thread_) thread_->drain();
  for (const auto& rings : rings_) {
    for (Ring& ring : rings->all) ring.watcher.drain();
  }
}

void Launcher::close() {
  if (thread_) thread_->stop();
  thread_.reset();
}

template <class Work>
bool Launcher::attempt(Work work) {
  try {
    if (!is_stopped_) work();
  } catch (const std::exception& error) {
    stop(std::string("An exchange of GPU arrays failed: ") + error.what());
  }
  return !is_stopped_;
}

void Launcher::start(std::shared_ptr<Transfer> transfer, Ring& ring, std::function<void(Flight&)> prepare,
                     std::function<void(Flight&)> launch) {
  const auto flight = std::make_shared<Flight>();
  flight->transfer = std::move(transfer);
  flight->ring = &ring;
  Lock lock(mutex_);
  if (const std::string error = error_; !error.empty()) return lock.unlock(), flight->transfer->finish(error);
  flights_.insert(flight);
  lock.unlock();
  auto run = [self = shared_from_this(), flight, &ring, prepare = std::move(prepare), launch = std::move(launch)] {
    if (!self->attempt([&] { prepare(*flight); })) return;
    const auto hand_over = [&] { ring.watcher.submit([self, flight] { self->watch(flight); }); };
    if (self->spin_ > 0) hand_over();  // waking takes as long as a launch
    self->attempt([&] { launch(*flight); });
    flight->is_launching = false;
    if (self->spin_ <= 0) hand_over();
  };
  thread_ ? thread_->submit(std::move(run)) : run();
}

void Launcher::watch(const std::shared_ptr<Flight>& flight) {
  poll_until([&] { return !flight->is_launching; }, true);
  if (!attempt([&] { await_streams(*flight); })) return;
  flight->transfer->finish("");
  const Lock lock(mutex_);
  flights_.erase(flight);
}

void Launcher::await_streams(Flight& flight) const {
  const double limit = now() + spin_;
  for (const auto& event : flight.ends) {
    const CurrentContext current = event->device->use();
    bool has_happened = false;
    while (now() < limit && !(has_happened = event->has_happened())) sched_yield();
    if (!has_happened) event->wait();
  }
  if (flight.marks.empty()) return;
  const CurrentContext current = flight.marks[0].device->use();
  const auto phase = [&](size_t index) { return flight.marks[index + 1].seconds_since(flight.marks[index]); };
  flight.transfer->phases = {phase(0), phase(1), phase(2)};
}

void Launcher::await_flights_with_its_inputs(const Flight& flight, const Lane& lane) {
  std::vector<std::shared_ptr<Flight>> earlier;
  {
    const Lock lock(mutex_);
    for (const auto& other : flights_) {
      if (other->ring != flight.ring && !other->ends.empty()) earlier.push_back(other);
    }
  }
  for (const auto& other : earlier) {
    if (inputs_overlap(*other->transfer, *flight.transfer)) other->ends.back()->hold_up(lane.stream);
  }
}

void Launcher::await_turn(const Lane& lane) {
  const Turn& latest = turns_[lane.device.get()];
  if (latest.end && latest.stream != lane.stream) latest.end->hold_up(lane.stream);
}

void Launcher::end_turn(const Lane& lane, std::shared_ptr<Event> end) {
  turns_[lane.device.get()] = {lane.stream, std::move(end)};
}

void Launcher::call_as_group(int64_t process_set, const std::vector<void*>& comms,
                             const std::function<int(const Nccl&)>& calls) {
  // A stop is followed by an abort, which frees the communicators.
  const auto hold_off_abort = [&] {
    Lock lock(mutex_);
    if (is_stopped_) throw std::runtime_error(reason_);
    return lock;
  };
  {
    const Lock lock = hold_off_abort();
    ++calls_, calling_set_ = process_set;
  }
  int status = nccl_.group_start();
  if (!status) status = calls(nccl_);
  if (const int end = nccl_.group_end(); !status || status == Nccl::kInProgress) status = end ? end : status;
  nccl_.check(status);
  for (size_t i = 0; status == Nccl::kInProgress && i < comms.size(); ++i) {
    poll_until([&] {
      int state = 0;
      const Lock lock = hold_off_abort();
      nccl_.check(nccl_.state(comms[i], &state));
      nccl_.check(state);
      return state == 0;
    });
  }
  const Lock lock(mutex_);
  calling_set_.reset();
}

void Launcher::stop(const std::string& reason) {
  const Lock lock(mutex_);
  if (!is_stopped_.exchange(true)) reason_ = reason;
}

std::string Launcher::reason_to_stop() const {
  const Lock lock(mutex_);
  return reason_;
}

void Launcher::fail_flights(const std::string& error) {
  Lock lock(mutex_);
  error_ = error;
  const auto flights = flights_;  // they stay, as a stream may yet read their memory
  lock.unlock();
  for (const auto& flight : flights) flight->transfer->finish(error);
}

std::optional<std::pair<uint64_t, int64_t>> Launcher::call_under_way() const {
  const Lock lock(mutex_);
  return calling_set_ ? std::optional(std::pair(calls_, *calling_set_)) : std::nullopt;
}

}  // namespace hvd::gpu
