#include "update/gpu_update.h"

#include <stdexcept>

#include "../../cuda/update_piece.cu"

namespace hvd::gpu {
namespace {

using KernelKey = std::pair<Formula, DType>;

struct Updater {
  std::shared_ptr<Device> device;
  void* stream;
  std::map<KernelKey, std::vector<void*>> kernels;
  std::mutex alone;  // for the stream and the scratch
  char* scratch = nullptr;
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

size_t scratch_bytes_for(const Use& use) {
  size_t bytes = 0;
  for (size_t row = 0; row < use.rows.size(); ++row) {
    if (use.update->targets[row].operands.formula != Formula::kLamb) continue;
    bytes += 2 * sizeof(double) * tiles_of(use.rows[row].bytes / item_size(use.rows[row].type));
  }
  return bytes;
}

// The launches of a batch. Pieces that share a kernel, which is usually all, fill one before the next.
class Launches {
 public:
  Launches(const Updater& updater, const Places& places, void* stream, char* scratch)
      : updater_(updater), places_(places), stream_(stream), scratch_(scratch) {}

  void add(const Use& use) {
    const Update& update = *use.update;
    for (size_t row = 0; row < use.rows.size(); ++row, ++rows_) {
      const Update::Target& target = update.targets[row];
      const Span shard = shard_of(use.rows[row].bytes / item_size(use.rows[row].type), update.member, update.members);
      if (shard.count == 0) continue;
      const Operands at = target.operands.from(shard.begin, 0);
      char* place = places_.offsets.empty() ? nullptr : places_.base + places_.offsets.at(rows_);
      UpdatePieces& pieces = waiting_[{at.formula, at.type}];
      const UpdatePiece piece{int64_t(shard.count), places_.hold_sums ? place : at.gradient,
                              places_.hold_sums ? const_cast<char*>(at.gradient) : nullptr, at.weight, at.master,
                              {at.states[0], at.states[1], at.states[2]}, update.members > 1 ? place : nullptr,
                              update.numbers->of(target.tensor, at.formula), tiles_in(pieces)};
      pieces.all[pieces.count++] = piece;
      if (pieces.count == UpdatePieces::kMost) launch({at.formula, at.type}, pieces);
    }
  }

  void finish() {
    for (auto& [key, pieces] : waiting_) {
      if (pieces.count) launch(key, pieces);
    }
  }

 private:
  static unsigned tiles_in(const UpdatePieces& pieces) {
    if (pieces.count == 0) return 0;
    const UpdatePiece& last = pieces.all[pieces.count - 1];
    return last.first_tile + unsigned(tiles_of(last.count));
  }

  void launch(KernelKey key, UpdatePieces& pieces) {
    const Driver& driver = updater_.device->driver;
    pieces.sums_are_half = places_.are_half;
    void* arguments[] = {&pieces, &scratch_};
    const std::vector<void*> kernels = kernels_of(updater_, key);
    for (size_t pass = 0; pass < kernels.size(); ++pass) {
      const unsigned blocks = pass == 1 ? pieces.count : tiles_in(pieces);
      driver.check(driver.launch(kernels[pass], blocks, 1, 1, kUpdateThreads, 1, 1, 0, stream_, arguments, nullptr));
    }
    pieces.count = 0;
  }

  const Updater& updater_;
  const Places& places_;
  void* stream_;
  char* scratch_;
  std::map<KernelKey, UpdatePieces> waiting_;
  size_t rows_ = 0;
};

void run_alone(Updater& updater, const Use& use) {
  const std::lock_guard<std::mutex> lock(updater.alone);
  const Driver& driver = updater.device->driver;
  if (const size_t bytes = scratch_bytes_for(use); bytes > updater.capacity) {
    // The smaller one stays: freeing it would wait for the whole device, and so for other ranks.
    const size_t capacity = std::max<size_t>(2 * bytes, 1 << 20);
    driver.check(driver.allocate(&updater.scratch, capacity));
    updater.capacity = capacity;
  }
  const Places in_gradients;
  Launches launches(updater, in_gradients, updater.stream, updater.scratch);
  launches.add(use);
  launches.finish();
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

bool can_update(const Transfer& transfer) {
  const auto has_numbers = [](const auto& use) { return use->update && use->update->numbers->usable(); };
  return !transfer.uses.empty() && std::all_of(transfer.uses.begin(), transfer.uses.end(), has_numbers);
}

size_t update_scratch_bytes(const Transfer& transfer) {
  size_t bytes = 0;
  for (const auto& use : transfer.uses) bytes += scratch_bytes_for(*use);
  return bytes;
}

void launch_updates(const Transfer& transfer, const Places& places, void* stream, char* scratch) {
  Launches launches(updater_of(*transfer.uses.at(0)), places, stream, scratch);
  for (const auto& use : transfer.uses) {
    launches.add(*use);
    use->update->applied = true;
  }
  launches.finish();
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
