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
