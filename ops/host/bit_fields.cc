// The values are laid out in as many rows as an integer has bits, and each column is packed into `width` rows.
// No bits move between the integers of a word, so the loops work on whole words, and vectorise.
#include "host/bit_fields.h"

#include <algorithm>
#include <cstring>

#include "host/kernels.h"

namespace hvd {
namespace {

typedef uint64_t Word __attribute__((aligned(1), may_alias));

constexpr size_t kRowWords = 32, kMostRows = 32;

// The lowest `bits` of each integer in a word.
uint64_t low_bits(size_t bits, size_t rows) {
  return ((uint64_t(1) << bits) - 1) * (~uint64_t(0) / ((uint64_t(1) << rows) - 1));
}

// Where a row's bits go: `first` of them into row `at` from bit `shift` on, and the others into the next.
struct Place {
  size_t at, shift, first;
  uint64_t first_mask, second_mask;
};

struct Layout {
  Layout(const BitFields& fields) : rows(8 * fields.item), width(fields.width) {
    for (size_t row = 0; row < rows; ++row) {
      const size_t shift = row * width % rows, first = std::min(width, rows - shift);
      places[row] = {row * width / rows, shift, first, low_bits(first, rows), low_bits(width - first, rows)};
    }
  }

  void pack(const Word* __restrict values, size_t words, Word* __restrict packed) const {
    for (size_t row = 0; row < rows; ++row, values += words) {
      const auto [at, shift, first, first_mask, second_mask] = places[row];
      Word* to = packed + at * words;
      if (shift == 0) std::memcpy(to, values, words * sizeof(Word));
      for (size_t i = 0; shift && i < words; ++i) to[i] |= (values[i] & first_mask) << shift;
      for (size_t i = 0; second_mask && i < words; ++i) to[words + i] = values[i] >> first & second_mask;
    }
  }

  void unpack(const Word* __restrict packed, size_t words, Word* __restrict values) const {
    for (size_t row = 0; row < rows; ++row, values += words) {
      const auto [at, shift, first, first_mask, second_mask] = places[row];
      const Word* from = packed + at * words;
      for (size_t i = 0; i < words; ++i) values[i] = from[i] >> shift & first_mask;
      for (size_t i = 0; second_mask && i < words; ++i) values[i] |= (from[words + i] & second_mask) << first;
    }
  }

  size_t row_words(size_t bytes) const { return (bytes + rows * sizeof(Word) - 1) / (rows * sizeof(Word)); }

  const size_t rows, width;
  Place places[kMostRows];
};

}  // namespace

size_t BitFields::packed_bytes(size_t count) const { return (count + 63) / 64 * width * sizeof(Word); }

void BitFields::pack(const char* values, size_t count, char* packed) const {
  const Layout layout(*this);
  const size_t block = layout.rows * kRowWords * sizeof(Word);
  size_t left = count * item;
  with_simd([&] {
    for (; left >= block; left -= block, values += block, packed += width * kRowWords * sizeof(Word)) {
      layout.pack(reinterpret_cast<const Word*>(values), kRowWords, reinterpret_cast<Word*>(packed));
    }
  });
  uint64_t padded[kMostRows * kRowWords] = {};
  std::memcpy(padded, values, left);
  layout.pack(padded, layout.row_words(left), reinterpret_cast<Word*>(packed));
}

void BitFields::unpack(const char* packed, size_t count, char* values) const {
  const Layout layout(*this);
  const size_t block = layout.rows * kRowWords * sizeof(Word);
  size_t left = count * item;
  with_simd([&] {
    for (; left >= block; left -= block, values += block, packed += width * kRowWords * sizeof(Word)) {
      layout.unpack(reinterpret_cast<const Word*>(packed), kRowWords, reinterpret_cast<Word*>(values));
    }
  });
  uint64_t padded[kMostRows * kRowWords];
  layout.unpack(reinterpret_cast<const Word*>(packed), layout.row_words(left), padded);
  std::memcpy(values, padded, left);
}

}  // namespace hvd
