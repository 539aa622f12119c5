// The loops over host memory. The vector and portable forms give the same bits.
#pragma once

#include "dtype.h"

#if defined(__x86_64__)
// `flatten` inlines the portable templates, so the compiler vectorises them again for AVX2.
#define HVD_AVX2 __attribute__((target("avx2,f16c"), flatten))
#endif

namespace hvd {

inline bool g_avx2 = false;

#ifdef HVD_AVX2
template <class Loops>
HVD_AVX2 void with_avx2(Loops loops) {
  loops();
}
#endif

// Runs portable loops, compiled for the widest vectors in use.
template <class Loops>
void with_simd(Loops loops) {
#ifdef HVD_AVX2
  if (g_avx2) return with_avx2(loops);
#endif
  loops();
}

// The hardware stops fetching ahead at the end of each page. The address may lie beyond the array.
inline void fetch_ahead(const void* at) { __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(at) + 4096)); }

// Calls body(i) for each i below `count`, and fetches `arrays` ahead. No call may depend on another's stores.
template <class Body, class... Element>
void for_streaming(size_t count, Body body, const Element*... arrays) {
  constexpr size_t kBlock = 64, kLine = 64;
  const auto fetch = [](const auto* block) {
    for (size_t at = 0; at < kBlock; at += kLine / sizeof *block) fetch_ahead(block + at);
  };
  size_t done = 0;
  for (; done + kBlock <= count; done += kBlock) {
    (fetch(arrays + done), ...);
#pragma GCC ivdep
    for (size_t i = 0; i < kBlock; ++i) body(done + i);
  }
  for (; done < count; ++done) body(done);
}

// Applied after combining: multiply, then divide. Integers truncate toward zero.
struct Scale {
  double factor = 1;
  int64_t divisor = 1;
};

// Returns the name of the loops now in use.
const char* use_simd(bool wanted);

// The types below are scalar types. `output` may be one of the inputs, but may not overlap one otherwise.
void combine(void* output, const void* const* inputs, int input_count, size_t count, DType type, Combiner combiner,
             Scale scale);
void convert(void* output, DType output_type, const void* input, DType input_type, size_t count, double factor);
// Combines two inputs, one of which is `slot`, and refills `slot` from `next` in the same pass.
void trade(void* output, const void* const* inputs, void* slot, const void* next, size_t count, DType type,
           Combiner combiner, Scale scale);
void fill_neutral(void* output, DType type, size_t count, Combiner combiner);

}  // namespace hvd
