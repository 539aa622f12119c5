// SyncBatchNorm's kernels. Follows numbers.cu and channels.cu.
//
// The first and the last give each thread one channel's elements in every `slices`-th row and every
// `lanes`-th place, so that neighbours read neighbours in any layout. No atomics: every run adds alike.

__device__ inline int64 thread_number() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

struct Share {
  int64 slices, lanes, lane, channel, slice;

  __device__ Share(const Pass& pass, int64 slices, int64 lanes) : slices(slices), lanes(lanes) {
    lane = thread_number() % lanes;
    channel = thread_number() / lanes % pass.channels;
    slice = thread_number() / lanes / pass.channels;
  }

  template <class Visitor>
  __device__ void visit(const Pass& pass, Visitor visitor) const {
    const int64 step = slices * pass.channels * pass.inner, end = pass.outer * pass.channels * pass.inner;
    for (int64 place = lane; place < pass.inner; place += lanes) {
#pragma unroll 4
      for (int64 i = (slice * pass.channels + channel) * pass.inner + place; i < end; i += step) visitor(i);
    }
  }
};

// Each thread's two sums go into `parts`, of shape (slices * lanes, 2, channels).
template <class T>
__global__ void measure_channels(Pass pass, int64 slices, int64 lanes, double* parts) {
  const Share share(pass, slices, lanes);
  if (share.slice >= slices) return;
  const T* x = reinterpret_cast<const T*>(pass.x);
  const T* factor = pass.backward ? reinterpret_cast<const T*>(pass.dy) : x;
  double plain = 0, weighted = 0;
  share.visit(pass, [&](int64 i) {
    const double value = widen(factor[i]);
    plain += value;
    weighted += value * widen(x[i]);
  });
  double* own = parts + (share.slice * lanes + share.lane) * 2 * pass.channels + share.channel;
  own[0] = plain;
  own[pass.channels] = weighted;
}

// Adds `rows` rows into `fewer`.
template <class T>
__global__ void fold_rows(const T* source, int64 rows, int64 columns, int64 fewer, T* target) {
  const int64 own = thread_number();
  if (own >= fewer * columns) return;
  T total = 0;
#pragma unroll 8
  for (int64 i = own; i < rows * columns; i += fewer * columns) total += source[i];
  target[own] = total;
}

template <class Real>
__global__ void finish_channels(Pass pass, const double* sums, Line<Real>* lines) {
  if (thread_number() < pass.channels) lines[thread_number()] = finish_channel<Real>(pass, sums, thread_number());
}

template <class T>
__global__ void apply_lines(Pass pass, int64 slices, int64 lanes, const void* lines) {
  typedef decltype(widen(T())) Real;
  const Share share(pass, slices, lanes);
  if (share.slice >= slices) return;
  const Line<Real> line = static_cast<const Line<Real>*>(lines)[share.channel];
  const T* __restrict__ x = reinterpret_cast<const T*>(pass.x);
  const T* __restrict__ dy = reinterpret_cast<const T*>(pass.dy);
  T* __restrict__ result = reinterpret_cast<T*>(pass.result.address);
  share.visit(pass, [&](int64 i) {
    Real value = (widen(x[i]) - line.centre) * line.slope + line.offset;
    if (pass.backward) value += widen(dy[i]) * line.gain;
    if (pass.result.adds) value += widen(result[i]);
    narrow(value, result[i]);
  });
}
