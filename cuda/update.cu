// Unpacks a batch's sums and applies the optimizer, in one kernel. Follows block_sum.cu and update_piece.cu.
//
// A warp's accesses are neighbours but no vectors, so shards and views may start anywhere at full speed.

// The piece that has this block's tile.
template <class Piece>
__device__ inline Piece* piece_of_block(Piece* pieces, int64 count) {
  while (count > 1) {
    const int64 half = count / 2;
    if (pieces[half].first_tile <= blockIdx.x) pieces += half, count -= half;
    else count = half;
  }
  return pieces;
}

// Not through pack.cu's `global`: with that, NVRTC 11.8 and 13.0 never finish compiling these kernels.
template <class T>
__device__ inline T& element(const char* memory, int64 index) {
  return reinterpret_cast<T*>(const_cast<char*>(memory))[index];
}

// A float16 weight is updated in its float32 master.
template <class T>
struct Weights {
  typedef decltype(widen(T())) Real;

  static __device__ Real load(const hvd::UpdatePiece& piece, int64 i) {
    return element<Real>(sizeof(T) < sizeof(Real) ? piece.master : piece.weight, i);
  }

  static __device__ void store(const hvd::UpdatePiece& piece, int64 i, Real value) {
    T narrowed;
    narrow(value, narrowed);
    if (sizeof(T) < sizeof(Real)) element<Real>(piece.master, i) = value;
    element<T>(piece.weight, i) = narrowed;
    if (piece.gathered) element<T>(piece.gathered, i) = narrowed;
  }
};

// For LAMB it leaves the weights, and gives `squares` each tile's sums of squared weights and directions.
template <int kNumber, class T>
__global__ void __launch_bounds__(hvd::kUpdateThreads)
    update_pieces(const hvd::UpdatePieces pieces, double* squares) {
  using namespace hvd;
  typedef typename Weights<T>::Real Real;
  constexpr Formula kFormula = Formula(kNumber);
  constexpr int kStates = state_count(kFormula), kAtOnce = 4;
  const UpdatePiece piece = *piece_of_block(pieces.all, pieces.count);
  const int64 start = int64(blockIdx.x - piece.first_tile) * kUpdateTile;
  const int left = piece.count - start < kUpdateTile ? piece.count - start : kUpdateTile;
  double weight_squares = 0, direction_squares = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < left; first += kAtOnce * kUpdateThreads) {
    // All loads come before the first store, so that they are in flight together.
    T sums[kAtOnce];
    Real weights[kAtOnce], states[kAtOnce][3] = {};
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (first + k * kUpdateThreads >= left) break;
      const int64 i = start + first + k * kUpdateThreads;
      if (pieces.sums_are_half) narrow(widen(element<float16>(piece.sums, i)), sums[k]);
      else sums[k] = element<T>(piece.sums, i);
      weights[k] = Weights<T>::load(piece, i);
#pragma unroll
      for (int s = 0; s < kStates; ++s) states[k][s] = element<Real>(piece.states[s], i);
    }
#pragma unroll
    for (int k = 0; k < kAtOnce; ++k) {
      if (first + k * kUpdateThreads >= left) break;
      const int64 i = start + first + k * kUpdateThreads;
      const Real result = updated<kFormula>(weights[k], widen(sums[k]), states[k], piece.coefficients);
      if (piece.gradient) element<T>(piece.gradient, i) = sums[k];
#pragma unroll
      for (int s = 0; s < kStates; ++s) element<Real>(piece.states[s], i) = states[k][s];
      if constexpr (kFormula == Formula::kLamb) {
        const double direction = lamb_direction(result, states[k][0], states[k][1], piece.coefficients);
        weight_squares += double(result) * result;
        direction_squares += direction * direction;
      } else {
        Weights<T>::store(piece, i, result);
      }
    }
  }
  if constexpr (kFormula == Formula::kLamb) {
    const double weights = block_sum<0>(weight_squares), directions = block_sum<1>(direction_squares);
    if (threadIdx.x == kUpdateThreads - 1) squares[2 * blockIdx.x] = weights, squares[2 * blockIdx.x + 1] = directions;
  }
}

// A block for each piece scales its rate by LAMB's trust ratio, and leaves that in place of its first square.
template <class Sum>
__global__ void lamb_rates(const hvd::UpdatePieces pieces, Sum* squares) {
  const hvd::UpdatePiece piece = pieces.all[blockIdx.x];
  Sum *own = squares + 2 * piece.first_tile, weights = 0, directions = 0;
  for (int64 tile = threadIdx.x; tile * hvd::kUpdateTile < piece.count; tile += blockDim.x) {
    weights += own[2 * tile];
    directions += own[2 * tile + 1];
  }
  weights = block_sum<0>(weights), directions = block_sum<1>(directions);
  if (threadIdx.x == blockDim.x - 1) own[0] = hvd::lamb_rate(weights, directions, piece.coefficients);
}

template <class T>
__global__ void lamb_steps(const hvd::UpdatePieces pieces, double* rates) {
  typedef typename Weights<T>::Real Real;
  const hvd::UpdatePiece piece = *piece_of_block(pieces.all, pieces.count);
  const int64 start = int64(blockIdx.x - piece.first_tile) * hvd::kUpdateTile;
  for (int64 i = start + threadIdx.x; i < start + hvd::kUpdateTile && i < piece.count; i += blockDim.x) {
    const Real weight = Weights<T>::load(piece, i);
    const Real mean = element<Real>(piece.states[0], i), variance = element<Real>(piece.states[1], i);
    const Real direction = hvd::lamb_direction(weight, mean, variance, piece.coefficients);
    Weights<T>::store(piece, i, weight - Real(rates[2 * piece.first_tile]) * direction);
  }
}
