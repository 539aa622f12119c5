// Packs or unpacks a whole batch in one launch, scaling and casting on the way. Follows numbers.cu.
//
// Each block moves one tile, so the work is balanced by bytes whatever the tensors' sizes. Stores are
// aligned vectors. A misaligned source is read as aligned vectors too, and shifted into place.

typedef unsigned long long Address;

// ops/gpu/lane.cc has the same numbers.
const int kThreads = 256;
const int kTileBytes = 16384;  // of the wider type
const int64 kNoSource = -1;

const int kVectorBytes = 16;
const int kVectorsPerThread = kTileBytes / kVectorBytes / kThreads;
const int kLineBytes = 128;

struct Tile {
  int64 source;  // from the launch's source base, or kNoSource for a rank that has joined
  int64 target;
  int64 count;
};

template <int kBytes> struct Word;
template <> struct Word<2> { typedef unsigned short Type; };
template <> struct Word<4> { typedef unsigned Type; };
template <> struct Word<8> { typedef unsigned long long Type; };
template <> struct Word<16> {
  struct alignas(16) Type {
    unsigned long long low, high;
  };
};

// The word that starts `bytes` into `first` and goes on in `second`.
template <class W>
__device__ inline W straddle(W first, W second, int bytes) {
  return bytes ? W(first >> 8 * bytes | second << 8 * (int(sizeof(W)) - bytes)) : first;
}

__device__ inline Word<16>::Type straddle(Word<16>::Type first, Word<16>::Type second, int bytes) {
  const bool far = bytes >= 8;
  const unsigned long long a = far ? first.high : first.low;
  const unsigned long long b = far ? second.low : first.high;
  const unsigned long long c = far ? second.high : second.low;
  return {straddle(a, b, bytes % 8), straddle(b, c, bytes % 8)};
}

// A plain cast would give a generic pointer, whose accesses are slower.
template <class T>
__device__ inline T* global(Address address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// Without `volatile`, the compiler merges the bytes back into one misaligned access.
template <class T>
__device__ inline T load_element(Address address) {
  if (address % sizeof(T) == 0) return *global<const T>(address);
  Address bits = 0;
  for (int i = 0; i < sizeof(T); ++i) bits |= Address(global<const volatile uint8>(address)[i]) << 8 * i;
  return same_bits<T>(bits);
}

template <class T>
__device__ inline void store_bytes(Address address, T value) {
  Address bits = 0;
  memcpy(&bits, &value, sizeof(T));
  for (int i = 0; i < sizeof(T); ++i) global<volatile uint8>(address)[i] = bits >> 8 * i;
}

template <class From, class To, bool kScaled>
struct Mover {
  static const int kLanes = kVectorBytes / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To));
  static const int kTileCount = kLanes * (kTileBytes / kVectorBytes);
  typedef typename Word<kLanes * sizeof(From)>::Type In;
  typedef typename Word<kLanes * sizeof(To)>::Type Out;
  typedef Cast<From, To, kScaled> Element;

  static __device__ Out convert(In word, Factors factors) {
    From from[kLanes];
    To to[kLanes];
    memcpy(from, &word, sizeof(In));
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = Element::apply(from[lane], factors);
    Out result;
    memcpy(&result, to, sizeof(Out));
    return result;
  }

  template <bool kShifted>
  static __device__ void move_vectors(Address source, Address target, int vectors, Factors factors) {
    const int shift = kShifted ? source % sizeof(In) : 0;
    const In* from = global<const In>(source - shift) + threadIdx.x;
    Out* to = global<Out>(target) + threadIdx.x;
    const int left = vectors - int(threadIdx.x);
    // All loads come before the first store, so that they are in flight together.
    In first[kVectorsPerThread], second[kVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (i * kThreads < left) {
        first[i] = from[i * kThreads];
        if (kShifted) second[i] = from[i * kThreads + 1];
      }
    }
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if (i * kThreads < left) {
        to[i * kThreads] = convert(kShifted ? straddle(first[i], second[i], shift) : first[i], factors);
      }
    }
  }

  static __device__ void move(Address source, Address target, int count, Factors factors) {
    if (target % sizeof(To)) {  // no vector of whole elements is aligned
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += kThreads) {
        const From value = load_element<From>(source + i * sizeof(From));
        store_bytes(target + i * sizeof(To), Element::apply(value, factors));
      }
      return;
    }
    // The head brings the target to a cache line. A shifted read reaches up to one vector beyond its
    // own bytes on either side, so head and tail then keep a vector back to stay inside the tensor.
    int head = -target % kLineBytes / sizeof(To);
    const bool shifted = (source + head * sizeof(From)) % sizeof(In) != 0;
    if (shifted && head < kLanes) head += kLineBytes / sizeof(To);
    const int spare = count - head - (shifted ? kLanes : 0);
    const int vectors = spare > 0 ? spare / kLanes : 0;

    // Head and tail together are fewer than kThreads elements.
    const int edge = int(threadIdx.x) < head ? threadIdx.x : threadIdx.x + vectors * kLanes;
    From value = From();
    if (edge < count) value = load_element<From>(source + edge * sizeof(From));
    if (shifted) {
      move_vectors<true>(source + head * sizeof(From), target + head * sizeof(To), vectors, factors);
    } else {
      move_vectors<false>(source + head * sizeof(From), target + head * sizeof(To), vectors, factors);
    }
    if (edge < count) *global<To>(target + edge * sizeof(To)) = Element::apply(value, factors);
  }
};

// Without `tiles`, the launch moves `count` elements from one base to the other.
template <class From, class To, bool kScaled>
__global__ void __launch_bounds__(kThreads)
    move_tiles(const Tile* tiles, int64 source_base, int64 target_base, int64 count, double scale,
               int64 divisor, int64 neutral) {
  typedef Mover<From, To, kScaled> M;
  Tile tile;
  if (tiles) {
    tile = tiles[blockIdx.x];
  } else {
    const int64 done = int64(blockIdx.x) * M::kTileCount;
    tile.source = source_base == kNoSource ? kNoSource : done * int64(sizeof(From));
    tile.target = done * sizeof(To);
    tile.count = count - done < M::kTileCount ? count - done : M::kTileCount;
  }
  const Address target = target_base + tile.target;
  if (tile.source == kNoSource) {
#pragma unroll 1
    for (int i = threadIdx.x; i < tile.count; i += kThreads) {
      store_bytes(target + i * sizeof(To), same_bits<To>(neutral));
    }
  } else {
    M::move(source_base + tile.source, target, tile.count, {scale, divisor});
  }
}
