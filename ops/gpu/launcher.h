// What all batches of one back end share: the order of their exchanges, their watchers, and how they fail.
#pragma once

#include <optional>
#include <unordered_set>

#include "gpu/lane.h"
#include "gpu/nccl.h"
#include "gpu/worker.h"
#include "queue/transfer.h"

namespace hvd::gpu {

struct Ring {
  std::vector<std::shared_ptr<Lane>> lanes;  // by slot
  Worker watcher;  // each ring has its own, so that a short batch never waits behind another ring's
};

// Those of one process set and ordering of devices.
struct Rings {
  std::deque<Ring> all;
  int64_t process_set;
  size_t turns = 0;  // batches started, which all members count alike
};

// One run of a batch, from its start until its streams are done.
struct Flight {
  std::shared_ptr<Transfer> transfer;
  const Ring* ring;
  Staging staging;
  std::vector<std::shared_ptr<Event>> ends;  // by device: perhaps that of the exchange, and then the last
  std::deque<Event> marks;                   // around the phases, on the first device
  std::atomic<bool> is_launching{true};
};

// Unless noted, only the coordinator's thread calls.
class Launcher : public std::enable_shared_from_this<Launcher> {
 public:
  // A watcher spins for `spin` seconds before it sleeps.
  Launcher(const Nccl& nccl, double spin) : nccl_(nccl), spin_(spin) {}

  std::shared_ptr<Rings> add_rings(int64_t process_set, const std::vector<std::vector<std::shared_ptr<Lane>>>& lanes);
  // With nothing in flight.
  void remove_rings(const std::shared_ptr<Rings>& rings);
  // For a launch that waits for its stream. From then on, all move to one thread, which keeps their order.
  void launch_on_a_thread();
  // Waits for all that was started, or on that thread, for all that it has launched.
  void settle();
  void close();

  // `prepare` may settle. `launch` must leave the flight's events, and nothing may grow in it.
  void start(std::shared_ptr<Transfer> transfer, Ring& ring, std::function<void(Flight&)> prepare,
             std::function<void(Flight&)> launch);
  // Within a launch, for arrays that no engine orders: a name's next use may have those of the last, on another ring.
  void await_flights_with_its_inputs(const Flight& flight, const Lane& lane);
  // Within a launch: NCCL can deadlock unless each GPU runs the calls of all its communicators in one order.
  void await_turn(const Lane& lane);
  void end_turn(const Lane& lane, std::shared_ptr<Event> end);
  void call_as_group(int64_t process_set, const std::vector<void*>& comms, const std::function<int(const Nccl&)>& calls);

  // Any thread may call these. After `stop`, nothing is launched and no flight succeeds, as an abort lets
  // events happen. The flights stay pending until `fail_flights` words their error.
  void stop(const std::string& reason);
  std::string reason_to_stop() const;
  void fail_flights(const std::string& error);
  // A number that is new for each group of calls, and its process set.
  std::optional<std::pair<uint64_t, int64_t>> call_under_way() const;

 private:
  void watch(const std::shared_ptr<Flight>& flight);
  void await_streams(Flight& flight) const;
  template <class Work>
  bool attempt(Work work);

  struct Turn {
    void* stream;
    std::shared_ptr<Event> end;
  };

  const Nccl nccl_;
  const double spin_;
  std::vector<std::shared_ptr<Rings>> rings_;
  std::optional<Worker> thread_;
  std::unordered_map<const Device*, Turn> turns_;  // the latest

  mutable std::mutex mutex_;  // for the rest
  std::unordered_set<std::shared_ptr<Flight>> flights_;
  std::atomic<bool> is_stopped_{false};
  std::string reason_, error_;
  uint64_t calls_ = 0;
  std::optional<int64_t> calling_set_;
};

}  // namespace hvd::gpu
