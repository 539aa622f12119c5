// PowerSGD's kernels, in the order of their launches. ops/powersgd/powersgd.h explains the method.
// Follows update.cu and powersgd_formulas.cu.
//
// Every sum has a fixed order and none is atomic, so all GPUs make the same bits of the same sums.

// backends/nccl/powersgd.py has the same, and writes the tables.
const int kMatrixThreads = 128, kVectorsAtOnce = 4, kBandRows = 8;

template <class T>
struct Matrix {
  typedef decltype(widen(T())) Real;

  int64 height, width, rank, slab_rows;
  int64 overflows;
  T *input, *output;  // these and the residual are null on a rank that stands in
  Real* residual;
  Real *p, *q;               // in the fusion buffer, where they are summed
  Real *own_q, *slab_sums;   // Q before the sum, and its terms for each slab of rows
  double *dots, *weights;    // `rank` x `rank` each

  __device__ Real at(int64 i, int64 j) const { return widen(input[i * width + j]) + residual[i * width + j]; }
  __device__ Real& kept_q(int64 k, int64 j) const { return residual[(height + k) * width + j]; }
};

struct FirstBlock {
  int64 first_tile;
};

// Gives this block's matrix, and its number among that matrix's blocks.
template <class T>
__device__ inline Matrix<T>* matrix_of_block(Matrix<T>* matrices, FirstBlock* firsts, int64 count, int64& block) {
  const FirstBlock* own = piece_of_block(firsts, count);
  block = blockIdx.x - own->first_tile;
  return matrices + (own - firsts);
}

__device__ inline int64 parts_of(int64 count, int64 each) { return (count + each - 1) / each; }
__device__ inline bool is_last_thread() { return threadIdx.x == blockDim.x - 1; }

// A block for each row and each four vectors.
template <class T>
__global__ void find_p(Matrix<T>* matrices, FirstBlock* firsts, int64 count) {
  int64 block;
  const Matrix<T> m = *matrix_of_block(matrices, firsts, count, block);
  const int64 groups = parts_of(m.rank, kVectorsAtOnce), i = block / groups, first = block % groups * kVectorsAtOnce;
  typename Matrix<T>::Real sums[kVectorsAtOnce] = {};
  for (int64 j = threadIdx.x; m.input && j < m.width; j += kMatrixThreads) {
    const auto value = m.at(i, j);
#pragma unroll
    for (int k = 0; k < kVectorsAtOnce; ++k) {
      if (first + k < m.rank) sums[k] += value * (m.kept_q(first + k, j) + hvd::start_noise(first + k, j));
    }
  }
  const double totals[] = {block_sum<0>(sums[0]), block_sum<1>(sums[1]), block_sum<2>(sums[2]), block_sum<3>(sums[3])};
#pragma unroll
  for (int k = 0; k < kVectorsAtOnce; ++k) {
    if (is_last_thread() && first + k < m.rank) m.p[(first + k) * m.height + i] = totals[k];
  }
}

template <class Real>
__device__ inline double block_dot(const Real* a, const Real* b, int64 count) {
  double sum = 0;
  for (int64 i = threadIdx.x; i < count; i += kMatrixThreads) sum += double(a[i]) * double(b[i]);
  return block_sum<0>(sum);
}

// A block for each pair of vectors.
template <class T>
__global__ void find_dots(Matrix<T>* matrices, FirstBlock* firsts, int64 count) {
  int64 block;
  const Matrix<T> m = *matrix_of_block(matrices, firsts, count, block);
  const int64 k = block / m.rank, b = block % m.rank;
  if (b > k) return;
  const double dot = block_dot(m.p + k * m.height, m.p + b * m.height, m.height);
  if (is_last_thread()) m.dots[block] = dot;
}

// One block, of which one thread works.
template <class T>
__global__ void find_weights(Matrix<T>* matrices, FirstBlock* firsts, int64 count) {
  int64 block;
  Matrix<T>& m = *matrix_of_block(matrices, firsts, count, block);
  if (is_last_thread()) m.overflows = !hvd::find_orthonormal_weights(m.dots, m.weights, m.rank);
}

// A thread for each row.
template <class T>
__global__ void make_p_orthonormal(Matrix<T>* matrices, FirstBlock* firsts, int64 count) {
  int64 block;
  const Matrix<T> m = *matrix_of_block(matrices, firsts, count, block);
  const int64 i = block * kMatrixThreads + threadIdx.x;
  if (i < m.height && !m.overflows) hvd::apply_weights(m.weights, m.rank, m.p + i, m.height);
}

// A thread for each column, each slab and each four vectors.
template <class T>
__global__ void sum_slabs(Matrix<T>* matrices, FirstBlock* firsts, int64 count) {
  int64 block;
  const Matrix<T> m = *matrix_of_block(matrices, firsts, count, block);
  const int64 groups = parts_of(m.rank, kVectorsAtOnce), tiles = parts_of(m.width, kMatrixThreads);
  const int64 first = block % groups * kVectorsAtOnce, slab = block / groups / tiles;
  const int64 j = block / groups % tiles * kMatrixThreads + threadIdx.x;
  if (j >= m.width || !m.input || m.overflows) return;
  const int64 begin = slab * m.slab_rows, end = begin + m.slab_rows < m.height ? begin + m.slab_rows : m.height;
  typename Matrix<T>::Real sums[kVectorsAtOnce] = {};
#pragma unroll 4
  for (int64 i = begin; i < end; ++i) {
    const auto value = m.at(i, j);
#pragma unroll
    for (int k = 0; k < kVectorsAtOnce; ++k) {
      if (first + k < m.rank) sums[k] += value * m.p[(first + k) * m.height + i];
    }
  }
#pragma unroll
  for (int k = 0; k < kVectorsAtOnce; ++k) {
    if (first + k < m.rank) m.slab_sums[(slab * m.rank + first + k) * m.width + j] = sums[k];
  }
}

// A thread for each element of Q.
template <class T>
__global__ void find_q(Matrix<T>* matrices, FirstBlock* firsts, int64 count, double prescale) {
  typedef typename Matrix<T>::Real Real;
  int64 block;
  const Matrix<T> m = *matrix_of_block(matrices, firsts, count, block);
  const int64 index = block * kMatrixThreads + threadIdx.x, size = m.rank * m.width;
  if (index >= size) return;
  const int64 slabs = m.input && !m.overflows ? parts_of(m.height, m.slab_rows) : 0;
  Real sum = 0;
  for (int64 slab = 0; slab < slabs; ++slab) sum += m.slab_sums[slab * size + index];
  m.own_q[index] = sum;
  m.q[index] = sum * Real(prescale);
}

// A block for each vector of Q. What scales it to length 1 takes the place of the weights.
template <class T>
__global__ void measure_q(Matrix<T>* matrices, FirstBlock* firsts, int64 count) {
  int64 k;
  Matrix<T>& m = *matrix_of_block(matrices, firsts, count, k);
  const double squares = block_dot(m.q + k * m.width, m.q + k * m.width, m.width);
  if (!is_last_thread()) return;
  m.weights[k] = hvd::unit_scale(squares);
  if (squares * 0 != 0) m.overflows = true;
}

// A thread for each column and each band of rows. It writes the result and the residual.
template <class T>
__global__ void split_matrix(Matrix<T>* matrices, FirstBlock* firsts, int64 count, double postscale) {
  typedef typename Matrix<T>::Real Real;
  int64 block;
  const Matrix<T> m = *matrix_of_block(matrices, firsts, count, block);
  const int64 tiles = parts_of(m.width, kMatrixThreads), first = block / tiles * kBandRows;
  const int64 j = block % tiles * kMatrixThreads + threadIdx.x;
  if (j >= m.width || !m.input) return;
  if (m.overflows) {
    for (int64 i = first; i < first + kBandRows && i < m.height; ++i) {
      narrow(same_bits<float>(0x7fc00000), m.output[i * m.width + j]);
    }
    return;
  }
  // All loads come before the first store, which might alias them for all that the compiler knows.
  Real errors[kBandRows] = {}, totals[kBandRows] = {};
#pragma unroll
  for (int i = 0; i < kBandRows; ++i) {
    if (first + i < m.height) errors[i] = m.at(first + i, j);
  }
  for (int64 k = 0; k < m.rank; ++k) {
    const Real own = m.own_q[k * m.width + j], summed = m.q[k * m.width + j] * Real(postscale);
#pragma unroll
    for (int i = 0; i < kBandRows; ++i) {
      const Real p = first + i < m.height ? m.p[k * m.height + first + i] : 0;
      errors[i] -= p * own;
      totals[i] += p * summed;
    }
  }
#pragma unroll
  for (int i = 0; i < kBandRows; ++i) {
    if (first + i >= m.height) break;
    m.residual[(first + i) * m.width + j] = errors[i];
    narrow(totals[i], m.output[(first + i) * m.width + j]);
  }
  for (int64 k = 0; first == 0 && k < m.rank; ++k) m.kept_q(k, j) = m.q[k * m.width + j] * m.weights[k];
}
