// The argument of update.cu's kernels, which ops/update/gpu_update.cc writes. Follows formulas.cu.

namespace hvd {

constexpr int kUpdateThreads = 256, kUpdateTile = 2048;  // a block's threads and elements

// One tensor, or one shard of it.
struct UpdatePiece {
  long long count;
  const char* sums;  // in the fusion buffer, or the gradient itself
  char* gradient;    // null if it holds the sums already
  char *weight, *master, *states[3];
  char* gathered;  // if not null, the new weights go here too
  Coefficients coefficients;
  unsigned first_tile;
};

// Passed by value: the coefficients are new in each step, and an upload would leave the GPU idle between kernels.
struct UpdatePieces {
  static constexpr int kMost = 32;
  int count, sums_are_half;
  UpdatePiece all[kMost];
};
static_assert(sizeof(UpdatePieces) + sizeof(double*) <= 4096, "CUDA's limit for a kernel's arguments");

}  // namespace hvd
