#include "gpu/lane.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace hvd::gpu {
namespace {

constexpr int64_t kThreads = 256, kTileBytes = 16384;  // as in cuda/pack.cu
constexpr size_t kFirstTileMemory = 2 << 20, kFullTileMemory = 32 << 20;  // the latter suits 10 GiB of tensors
constexpr size_t kMostPrepared = 1024;

int64_t elements_per_tile(const Cast& cast) { return kTileBytes / std::max(cast.source_bytes, cast.target_bytes); }

void cut(const Cast& cast, const Tile& piece, std::vector<Tile>& tiles) {
  const int64_t step = elements_per_tile(cast);
  for (int64_t done = 0; done < piece.count; done += step) {
    const int64_t source = piece.source + (piece.source == Tile::kNoSource ? 0 : done * cast.source_bytes);
    tiles.push_back({source, piece.target + done * cast.target_bytes, std::min(step, piece.count - done)});
  }
}

}  // namespace

char* Lane::reserve(Memory memory, size_t bytes) {
  Block& block = blocks_[memory];
  if (bytes > block.bytes) {
    block.data = grow_(memory, &bytes);
    block.bytes = block.data ? bytes : 0;
    if (!block.data) throw std::runtime_error("the GPU has no room for a buffer");
  }
  return block.data;
}

void Lane::upload(char* target, const void* source, size_t bytes, Staging& staging) const {
  const void* pinned = std::memcpy(staging.emplace_back(device, bytes).data, source, bytes);
  device->driver.check(device->driver.upload(target, pinned, bytes, stream));
}

void Lane::launch(void* kernel, size_t blocks, size_t threads, void** arguments) const {
  const Driver& driver = device->driver;
  driver.check(driver.launch(kernel, unsigned(blocks), 1, 1, unsigned(threads), 1, 1, 0, stream, arguments, nullptr));
}

const std::vector<Copies>& Lane::prepare(const std::string& key, const std::function<std::vector<Copies>()>& make,
                                         Staging& staging) {
  if (const auto found = prepared_.find(key); found != prepared_.end()) return found->second;
  if (prepared_.size() >= kMostPrepared) prepared_.clear(), tile_bytes_ = 0;
  std::vector<Copies> all = make();
  std::vector<Tile> tiles;
  for (Copies& copies : all) {
    if (!is_batched_ || copies.pieces.size() < 2) continue;
    const size_t first = tiles.size();
    for (const Tile& piece : std::exchange(copies.pieces, {})) cut(copies.cast, piece, tiles);
    copies.tile_count = tiles.size() - first;
  }
  if (const size_t bytes = tiles.size() * sizeof(Tile)) {
    char* place = room_for_tiles(bytes);
    upload(place, tiles.data(), bytes, staging);
    for (Copies& copies : all) copies.tiles = std::exchange(place, place + copies.tile_count * sizeof(Tile));
  }
  return prepared_[key] = std::move(all);
}

char* Lane::room_for_tiles(size_t bytes) {
  const Block& block = blocks_[kTiles];
  if (tile_bytes_ + bytes > block.bytes) {
    prepared_.clear(), tile_bytes_ = 0;
    reserve(kTiles, std::max({std::min(4 * block.bytes, kFullTileMemory), kFirstTileMemory, bytes}));
  }
  return block.data + std::exchange(tile_bytes_, tile_bytes_ + bytes);
}

void Lane::launch(const Copies& copies, char* base) const {
  const int64_t source_base = copies.packs ? 0 : int64_t(base), target_base = copies.packs ? int64_t(base) : 0;
  Cast cast = copies.cast;
  const auto move = [&](size_t blocks, char* tiles, Tile whole) {
    void* arguments[] = {&tiles, &whole.source, &whole.target, &whole.count, &cast.scale, &cast.divisor, &cast.neutral};
    launch(copies.kernel, blocks, kThreads, arguments);
  };
  if (copies.tile_count) move(copies.tile_count, copies.tiles, {source_base, target_base, 0});
  for (const Tile& piece : copies.pieces) {
    const bool has_source = piece.source != Tile::kNoSource;
    const Tile whole{piece.source + (has_source ? source_base : 0), piece.target + target_base, piece.count};
    if (!is_batched_ && cast.is_copy && has_source) {
      const auto source = reinterpret_cast<char*>(whole.source), target = reinterpret_cast<char*>(whole.target);
      device->driver.check(device->driver.copy(target, source, size_t(whole.count * cast.source_bytes), stream));
    } else {
      move(size_t((whole.count - 1) / elements_per_tile(cast) + 1), nullptr, whole);
    }
  }
}

}  // namespace hvd::gpu
