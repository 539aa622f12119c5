#include "update/gpu_update.h"

#include <cstring>
#include <stdexcept>

#include "../../cuda/update_piece.cu"

namespace hvd::gpu {
namespace {

using KernelKey = std::pair<Formula, DType>;

struct Updater {
  std::shared_ptr<Device> device;
  void* stream;
  std::map<KernelKey, std::vector<void*>> kernels;
  std::mutex alone;  // for the stream and the memory
  char* memory = nullptr;
  size_t capacity = 0;
};

std::mutex g_mutex;  // for the updaters and their kernels
auto& g_updaters = *new std::map<int64_t, Updater>;  // never destroyed: updates may run while the process exits

Updater& updater_of(const Use& use) {
  const std::lock_guard<std::mutex> lock(g_mutex);
  return g_updaters.at(use.rows.at(0).device);
}

std::vector<void*> kernels_of(const Updater& updater, KernelKey key) {
  const std::lock_guard<std::mutex> lock(g_mutex);
  return updater.kernels.at(key);
}

int64_t tiles_of(int64_t count) { return (count + kUpdateTile - 1) / kUpdateTile; }

size_t bytes_for(const Use& use) {
  size_t bytes = use.rows.size() * sizeof(UpdatePiece);
  for (size_t row = 0; row < use.rows.size(); ++row) {
    if (use.update->targets[row].operands.formula != Formula::kLamb) continue;
    bytes += 2 * sizeof(double) * tiles_of(use.rows[row].bytes / item_size(use.rows[row].type));
  }
  return bytes;
}

// The pieces of a batch. Those that share a kernel, which is usually all, share a launch.
class Pieces {
 public:
  void add(const Use& use, const Places& places) {
    const Update& update = *use.update;
    for (size_t row = 0; row < use.rows.size(); ++row, ++rows_) {
      const Update::Target& target = update.targets[row];
      const Span shard = shard_of(use.rows[row].bytes / item_size(use.rows[row].type), update.member, update.members);
      if (shard.count == 0) continue;
      const Operands at = target.operands.from(shard.begin, 0);
      char* place = places.offsets.empty() ? nullptr : places.base + places.offsets.at(rows_);
      std::vector<UpdatePiece>& pieces = by_kernel_[{at.formula, at.type}];
      pieces.push_back({tiles_in(pieces), int64_t(shard.count), places.hold_sums ? place : at.gradient, places.are_half,
                        places.hold_sums ? const_cast<char*>(at.gradient) : nullptr, at.weight, at.master,
                        {at.states[0], at.states[1], at.states[2]}, update.members > 1 ? place : nullptr,
                        update.numbers->of(target.tensor, at.formula)});
    }
  }

  // `staging` must last until the stream has read it.
  void launch(const Updater& updater, void* stream, char* staging, char* memory) const {
    const Driver& driver = updater.device->driver;
    for (const auto& [key, pieces] : by_kernel_) {
      const size_t bytes = pieces.size() * sizeof(UpdatePiece);
      driver.check(driver.upload(memory, std::memcpy(staging, pieces.data(), bytes), bytes, stream));
      staging += bytes;
      int64_t count = pieces.size();
      char* squares = memory + bytes;
      void* arguments[] = {&memory, &count, &squares};
      const std::vector<void*> kernels = kernels_of(updater, key);
      for (size_t pass = 0; pass < kernels.size(); ++pass) {
        const auto blocks = unsigned(pass == 1 ? count : tiles_in(pieces));
        driver.check(driver.launch(kernels[pass], blocks, 1, 1, kUpdateThreads, 1, 1, 0, stream, arguments, nullptr));
      }
    }
  }

 private:
  static int64_t tiles_in(const std::vector<UpdatePiece>& pieces) {
    return pieces.empty() ? 0 : pieces.back().first_tile + tiles_of(pieces.back().count);
  }

  std::map<KernelKey, std::vector<UpdatePiece>> by_kernel_;
  size_t rows_ = 0;
};

void run_alone(Updater& updater, const Use& use) {
  const std::lock_guard<std::mutex> lock(updater.alone);
  const Driver& driver = updater.device->driver;
  std::vector<char> staging(bytes_for(use));
  if (staging.size() > updater.capacity) {
    // The smaller one stays: freeing it would wait for the whole device, and so for other ranks.
    const size_t capacity = std::max<size_t>(2 * staging.size(), 1 << 20);
    driver.check(driver.allocate(&updater.memory, capacity));
    updater.capacity = capacity;
  }
  Pieces pieces;
  pieces.add(use, {});
  pieces.launch(updater, updater.stream, staging.data(), updater.memory);
  driver.check(driver.synchronize(updater.stream));
}

}  // namespace

void bind_device(int64_t number, std::shared_ptr<Device> device, void* stream) {
  const std::lock_guard<std::mutex> lock(g_mutex);
  Updater& updater = g_updaters[number];
  updater.device = std::move(device), updater.stream = stream;
}

void bind_kernels(int64_t device, Formula formula, DType type, std::vector<void*> kernels) {
  const std::lock_guard<std::mutex> lock(g_mutex);
  g_updaters.at(device).kernels[{formula, type}] = std::move(kernels);
}

size_t update_bytes(const Transfer& transfer) {
  size_t bytes = 0;
  for (const auto& use : transfer.uses) {
    if (!use->update || !use->update->numbers->usable()) return 0;
    bytes += bytes_for(*use);
  }
  return bytes;
}

void launch_updates(const Transfer& transfer, const Places& places, void* stream, char* pinned, char* memory) {
  Pieces pieces;
  for (const auto& use : transfer.uses) {
    pieces.add(*use, places);
    use->update->applied = true;
  }
  pieces.launch(updater_of(*transfer.uses.at(0)), stream, pinned, memory);
}

std::string update_alone(const Use& use) {
  try {
    Updater& updater = updater_of(use);
    const CurrentContext current = updater.device->use();
    run_alone(updater, use);
    return "";
  } catch (const std::exception& error) {
    return std::string("An update on the GPU failed: ") + error.what();
  }
}

}  // namespace hvd::gpu
