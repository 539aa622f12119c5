// One device's part of a ring: its stream, communicators and memory, and the launches of cuda/pack.cu.
#pragma once

#include <deque>
#include <functional>
#include <unordered_map>

#include "gpu/device.h"

namespace hvd::gpu {

// As in cuda/pack.cu. One side has addresses, and the other offsets from the launch's base.
struct Tile {
  static constexpr int64_t kNoSource = -1;
  int64_t source, target, count;
};

// What happens to each element on its way; see backends/nccl/casts.py.
struct Cast {
  int64_t source_bytes, target_bytes;
  double scale;
  int64_t divisor, neutral;
  bool is_copy;
};

// Pieces of any length, for one kernel.
struct Copies {
  void* kernel;
  Cast cast;
  std::vector<Tile> pieces;
  bool packs;
  // Their tiles on the device. Without any, each piece is a launch.
  char* tiles = nullptr;
  size_t tile_count = 0;
};

using Staging = std::deque<Pinned>;  // what the streams still read

// The device must be current in all calls.
class Lane {
 public:
  // As in backends/nccl/contexts.py.
  enum Memory { kBuffer, kScratch, kTiles };
  // Replaces one of them, once nothing is in flight. It may raise the size, and gives null if there is no room.
  using Grow = char* (*)(int memory, size_t* bytes);

  Lane(std::shared_ptr<Device> on, void* its_stream, Grow grow, bool is_batched)
      : device(std::move(on)), stream(its_stream), grow_(grow), is_batched_(is_batched) {}

  char* reserve(Memory memory, size_t bytes);
  void upload(char* target, const void* source, size_t bytes, Staging& staging) const;
  void launch(void* kernel, size_t blocks, size_t threads, void** arguments) const;

  // What `make` gives, with the tiles on the device. It is called only if `key` is new. Valid until the next call.
  const std::vector<Copies>& prepare(const std::string& key, const std::function<std::vector<Copies>()>& make,
                                     Staging& staging);
  void launch(const Copies& copies, char* base) const;

  const std::shared_ptr<Device> device;
  void* const stream;
  std::vector<void*> comms;  // by link

 private:
  char* room_for_tiles(size_t bytes);

  struct Block {
    char* data = nullptr;
    size_t bytes = 0;
  };

  Grow grow_;
  bool is_batched_;
  Block blocks_[3];
  // Tiles are appended to their memory, which starts afresh when it is full. The stream orders each
  // overwrite after the old tiles' last use, so that never waits.
  size_t tile_bytes_ = 0;
  std::unordered_map<std::string, std::vector<Copies>> prepared_;
};

}  // namespace hvd::gpu
