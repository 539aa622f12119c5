// Packs small unsigned integers, of one or four bytes each, into as many bits as they need.
#pragma once

#include <algorithm>
#include <cstddef>

namespace hvd {

struct BitFields {
  size_t item, width;  // bytes of an integer in memory, and bits on the wire

  // `largest` is only a bound, and may be more than an integer holds.
  static BitFields for_values_up_to(size_t largest, size_t item) {
    return {item, std::min(size_t(64 - __builtin_clzll(largest)), 8 * item)};
  }

  size_t packed_bytes(size_t count) const;
  void pack(const char* values, size_t count, char* packed) const;
  void unpack(const char* packed, size_t count, char* values) const;
};

}  // namespace hvd
