// For ThreadSanitizer, which sees only one process: each rank is a set of threads around a real queue,
// and all share one window. Callers submit in their own orders, and every sum is checked.
#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "host/cycle.h"

using namespace hvd;

namespace {

constexpr int kCallers = 2, kKeysPerCaller = 8, kKeys = kCallers * kKeysPerCaller, kSteps = 60;
constexpr size_t kSlotBytes = 32 * 1024, kLengths[] = {1, 300, 5000, 30000};
const Recipe kSum{DType::kFloat32, DType::kFloat32, Combiner::kSum, 1, {}};

float value_of(int key, int step, size_t index) { return float((key + step + index) % 97); }

std::shared_ptr<Use> use_of(std::vector<float>& values) {
  auto use = std::make_shared<Use>();
  char* data = reinterpret_cast<char*>(values.data());
  use->rows = {{data, data, int64_t(values.size() * sizeof(float)), DType::kFloat32, kCpu}};
  use->tracked = true;
  return use;
}

// Each key is used twice in a step, and another thread marks the uses ready, as MXNet's engine does.
void call(Queue& queue, int caller, int rank, int size) {
  std::mt19937 random(rank * kCallers + caller);
  std::vector<int> keys(2 * kKeysPerCaller);
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = caller * kKeysPerCaller + int(i / 2);
  for (int step = 0; step < kSteps; ++step) {
    std::shuffle(keys.begin(), keys.end(), random);
    std::vector<std::vector<float>> arrays(keys.size());
    std::vector<std::shared_ptr<Use>> uses;
    for (size_t i = 0; i < keys.size(); ++i) {
      arrays[i].resize(kLengths[keys[i] % 4]);
      for (size_t at = 0; at < arrays[i].size(); ++at) arrays[i][at] = value_of(keys[i], step, at) * float(rank + 1);
      uses.push_back(use_of(arrays[i]));
      queue.submit(std::to_string(keys[i]), uses.back());
    }
    std::thread engine([&] {
      std::for_each(uses.rbegin(), uses.rend(), [&](const auto& use) { queue.mark_ready(*use); });
    });
    for (size_t i = 0; i < keys.size(); ++i) {
      while (!uses[i]->wait(1)) continue;
      for (size_t at = 0; at < arrays[i].size(); ++at) {
        if (arrays[i][at] == value_of(keys[i], step, at) * float(size * (size + 1) / 2)) continue;
        std::fprintf(stderr, "Rank %d of %d has a wrong sum for key %d in step %d.\n", rank, size, keys[i], step);
        std::abort();
      }
    }
    engine.join();
  }
}

// The Python coordinator's part, with a key's number as its cache bit. A key's first use is a miss.
void coordinate(const std::shared_ptr<Queue>& queue, Cycle& cycle, const std::shared_ptr<Route>& route) {
  const auto plan = std::make_shared<Plan>(Plan{route, Plan::Kind::kAllreduce, {kSum}, 2 * kSlotBytes});
  uint64_t missed = 0;
  for (int left = 2 * kKeys * kSteps; left > 0;) {
    auto agreed = cycle.advance({missed, 0}, 1, 1, true);
    if (!agreed) {
      for (const Miss& miss : queue->misses()) missed |= uint64_t(1) << std::stoi(miss.name);
      // Going back to wait would starve the rounds: the watchdog's wakes come sooner than a pause ends.
      agreed = cycle.round({missed, 0}, 1);
    }
    std::vector<std::string> names;
    std::vector<int32_t> bits;
    for (int key = 0; key < kKeys; ++key) {
      if ((*agreed)[1] >> key & 1) bits.push_back(key);
      if (!((*agreed)[0] >> key & 1)) continue;
      names.push_back(std::to_string(key));
      queue->bind(names.back(), key);
    }
    missed &= ~(*agreed)[0];
    for (const auto& uses : {queue->take(bits), queue->take(names)}) {
      const auto transfer = std::make_shared<Transfer>(queue, uses);
      for (const auto& use : uses) transfer->batch_bytes += use->bytes;
      if (!uses.empty()) cycle.defer({plan, transfer});
      left -= int(uses.size());
    }
  }
  cycle.drain();
}

void run_rank(char* memory, int rank, int size) {
  const auto queue = std::make_shared<Queue>();
  const auto window = std::make_shared<Window>(memory, kSlotBytes, rank, size, 10e-6);
  const auto route_of = [&](const std::shared_ptr<Pipeline>& pipeline) {
    return std::make_shared<Route>(Route::Network{pipeline, {}, {}, 0, {size_t(size), size_t(size)}},
                                   Route::Host{{window}, size_t(size)});
  };
  const auto pipeline = std::make_shared<Pipeline>();
  const auto route = route_of(pipeline);
  Cycle cycle(queue, std::make_shared<Replays>(), pipeline, route_of(std::make_shared<Pipeline>()));
  queue->set_batching(200e-6, 1 << 20);

  std::atomic<bool> ended{false};
  std::vector<std::thread> threads;
  for (int caller = 0; caller < kCallers; ++caller) threads.emplace_back(call, std::ref(*queue), caller, rank, size);
  threads.emplace_back([&] {  // the watchdog
    for (; !ended; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
      queue->outstanding(), queue->longest_wait(), queue->running_for(), queue->busy_seconds();
      queue->wake(), cycle.lateness();
    }
  });
  coordinate(queue, cycle, route);
  ended = true;
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main() {
  use_simd(true);
  for (int size = 2; size <= 4; ++size) {
    struct alignas(4096) Page {
      char bytes[4096];
    };
    std::vector<Page> memory(Window::bytes_needed(kSlotBytes, size) / sizeof(Page) + 1);
    std::vector<std::thread> ranks;
    for (int rank = 0; rank < size; ++rank) ranks.emplace_back(run_rank, memory[0].bytes, rank, size);
    for (std::thread& rank : ranks) rank.join();
    std::printf("%d ranks: every sum is exact\n", size);
  }
}
