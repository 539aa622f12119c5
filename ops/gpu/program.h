// A plan of backends/nccl/plan.py, compiled: it puts each run of its batch on a ring's streams, without Python.
#pragma once

#include <variant>

#include "gpu/launcher.h"
#include "host/replays.h"

namespace hvd::gpu {

// The pieces that one launch packs or unpacks.
struct Move {
  struct Piece {
    int64_t tensor, within, offset, count;
  };

  std::vector<void*> kernels;  // by slot
  Cast cast;
  std::vector<Piece> pieces;
};

// As `Base` in plan.py. The last three are addresses of a row.
enum class Base : int64_t { kBuffer, kScratch, kInput, kOutput, kResidual };

// A word that gets an address of this run added.
struct Patch {
  int64_t word;
  Base base;
  int64_t row;
};

// Words for the scratch memory.
struct Table {
  std::vector<int64_t> words;
  std::vector<Patch> patches;
  int64_t offset;
};

struct Kernel {
  void* function;
  size_t blocks, threads;
  std::vector<int64_t> arguments;
  std::vector<Patch> patches;
};

// Allreduces that Python makes on the host, given the ring and each slot's buffer. It says whether they succeeded.
struct HostStage {
  using Function = int (*)(size_t ring, char** buffers, const Call* calls, size_t count);
  Function function;
  std::vector<Call> calls;
};

// Where an update finds its tensors in the buffer.
struct UpdatePlaces {
  std::vector<int64_t> offsets;
  bool hold_sums = false, are_half = false;
};

using Step = std::variant<std::vector<Call>, Table, Kernel, HostStage, UpdatePlaces>;

struct Layout {
  int64_t buffer_bytes, scratch_bytes;
  int64_t packed_start, packed_end, unpacked_start, unpacked_end;
  // A lone tensor's input and output can stand for the buffer if they have these alignments; 0 is never.
  int64_t send_alignment, receive_alignment;
  int64_t is_lone, is_alone, may_update, is_sharded;
};

class Program : public Replay, public std::enable_shared_from_this<Program> {
 public:
  // It takes the next of the first `ring_count` rings, and the watcher of that ring finishes the transfer.
  void start(Cycle& cycle, std::shared_ptr<Transfer> transfer) override;
  bool may_wait() const override { return true; }

  std::shared_ptr<Launcher> launcher;
  std::shared_ptr<Rings> rings;
  size_t ring_count;
  Layout layout;
  std::vector<Move> packs, unpacks;
  std::vector<Step> encodes, stages, decodes;  // after the packs, as the exchange, and after the unpacks
  std::optional<UpdatePlaces> sums;            // if an update can stand in for the unpack
  const uint64_t serial = ++serials_;

 private:
  static inline std::atomic<uint64_t> serials_{0};
};

}  // namespace hvd::gpu
