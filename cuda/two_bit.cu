// The pack and unpack of 2bit compression, which ops/host/two_bit.h explains. Follows update.cu.
//
// NCCL sums only whole numbers, so codes of -1, 0 or 1 are packed into int64 words, as the digits of a number in base
// 2^bits. That base is above twice the number of ranks, so the sum of the words has the sums of the codes for its
// digits, and cannot overflow. A thread has one word, whose elements lie `words` apart, so that neighbouring threads
// touch neighbouring memory. One more word after the others tells of an overflow.

// backends/nccl/two_bit.py writes these.
struct CodedPiece {
  int64 first_tile, count, words;
  char *input, *residual, *output, *codes;  // the first three are null for a rank that has joined
  int64 overflows;
};

__device__ inline int64 own_word(const CodedPiece& piece) {
  return (blockIdx.x - piece.first_tile) * blockDim.x + threadIdx.x;
}

// From the lowest digit up.
template <class Visitor>
__device__ inline void visit_word(const CodedPiece& piece, Visitor visitor) {
  if (own_word(piece) >= piece.words) return;
#pragma unroll 4
  for (int64 i = own_word(piece); i < piece.count; i += piece.words) visitor(i);
}

// A number as T holds it.
template <class T, class Real>
__device__ inline auto rounded(Real value) {
  T narrowed;
  narrow(value, narrowed);
  return widen(narrowed);
}

template <class T>
__device__ inline auto total_of(const CodedPiece& piece, int64 i) {
  return rounded<T>(widen(element<T>(piece.residual, i)) + widen(element<T>(piece.input, i)));
}

template <class T>
__global__ void find_overflows(CodedPiece* pieces, int64 count) {
  CodedPiece* own = piece_of_block(pieces, count);
  const CodedPiece piece = *own;
  bool finite = true;
  if (piece.input) visit_word(piece, [&](int64 i) { finite &= total_of<T>(piece, i) * 0 == 0; });
  if (!finite) own->overflows = true;
}

template <class T>
__global__ void encode_pieces(CodedPiece* pieces, int64 count, int64 bits, double threshold) {
  const CodedPiece piece = *piece_of_block(pieces, count);
  const auto bound = rounded<T>(threshold);
  unsigned long long word = 0, place = 1;
  if (piece.input && !piece.overflows) {
    visit_word(piece, [&](int64 i) {
      const auto total = total_of<T>(piece, i);
      const int code = (total >= bound) - (total <= -bound);
      narrow(total - code * bound, element<T>(piece.residual, i));
      word += code * place;
      place <<= bits;
    });
  }
  const int64 at = own_word(piece);
  if (at <= piece.words) element<int64>(piece.codes, at) = at < piece.words ? int64(word) : piece.overflows;
}

template <class T>
__global__ void decode_pieces(CodedPiece* pieces, int64 count, int64 bits, double worth) {
  const CodedPiece piece = *piece_of_block(pieces, count);
  if (!piece.output || own_word(piece) >= piece.words) return;
  const auto each = element<int64>(piece.codes, piece.words) ? same_bits<float>(0x7fc00000) : rounded<T>(worth);
  const int half = 1 << (bits - 1);
  int64 word = element<int64>(piece.codes, own_word(piece));
  visit_word(piece, [&](int64 i) {
    word += half;  // which makes the lowest digit positive, so that it borrows nothing from the next
    narrow((int(word & (2 * half - 1)) - half) * each, element<T>(piece.output, i));
    word >>= bits;
  });
}
