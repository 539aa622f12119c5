#include "host/kernels.h"

#include <limits>
#include <stdexcept>

#include "host/scalars.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace hvd {
namespace {

template <class Visitor>
void visit(DType type, Visitor visitor) {
  switch (type) {
    case DType::kFloat32: return visitor(float());
    case DType::kFloat64: return visitor(double());
    case DType::kFloat16: return visitor(Half());
    case DType::kBFloat16: return visitor(BFloat());
    case DType::kUint8: return visitor(uint8_t());
    case DType::kInt8: return visitor(int8_t());
    case DType::kInt32: return visitor(int32_t());
    case DType::kInt64: return visitor(int64_t());
    default: throw std::invalid_argument("not a scalar type");
  }
}

template <class Visitor>
void visit(Combiner combiner, Visitor visitor) {
  switch (combiner) {
    case Combiner::kSum: return visitor(Add());
    case Combiner::kMin: return visitor(Smaller());
    case Combiner::kMax: return visitor(Larger());
    case Combiner::kProduct: return visitor(Multiply());
    default: throw std::invalid_argument("not a combiner");
  }
}

template <class T, class Op>
inline void combine_range(T* output, const void* const* inputs, int input_count, size_t begin, size_t end, Op op,
                          Scale scale) {
  using W = Wide<T>;
  if constexpr (std::is_floating_point_v<T> && std::is_same_v<Op, Add>) {
    if (input_count == 2 && scale.divisor == 1) {
      const T *a = static_cast<const T*>(inputs[0]), *b = static_cast<const T*>(inputs[1]);
      const T factor = T(scale.factor);
      output += begin, a += begin, b += begin;
      return for_streaming(end - begin, [=](size_t i) { output[i] = (a[i] + b[i]) * factor; }, a, b);
    }
  }
  constexpr size_t kBlock = 512;
  W partial[kBlock];
  for (; begin < end; begin += kBlock) {
    const size_t count = std::min(kBlock, end - begin);
    const T* first = static_cast<const T*>(inputs[0]) + begin;
    for_streaming(count, [&](size_t i) { partial[i] = W(first[i]); }, first);
    for (int source = 1; source < input_count; ++source) {
      const T* next = static_cast<const T*>(inputs[source]) + begin;
      for_streaming(count, [&](size_t i) { op(partial[i], W(next[i])); }, next);
    }
    if (scale.factor != 1 || scale.divisor != 1) {
      for (size_t i = 0; i < count; ++i) partial[i] = finished(partial[i], scale);
    }
    for (size_t i = 0; i < count; ++i) output[begin + i] = T(partial[i]);
  }
}

template <class Out, class In>
inline void convert_range(Out* output, const In* input, size_t begin, size_t end, double factor) {
  using W = std::conditional_t<std::is_integral_v<In>, int64_t, Wide<In>>;
  for (size_t i = begin; i < end; ++i) output[i] = Out(Wide<Out>(scaled(W(input[i]), factor)));
}

#ifdef HVD_AVX2
HVD_AVX2 inline __m256 load8(const float* from) { return _mm256_loadu_ps(from); }
HVD_AVX2 inline __m256 load8(const Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
HVD_AVX2 inline void store8(float* to, __m256 value) { _mm256_storeu_ps(to, value); }
HVD_AVX2 inline void store8(Half* to, __m256 value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

template <class T, class Op>
HVD_AVX2 void combine_avx2(T* output, const void* const* inputs, int input_count, size_t count, Op op, Scale scale) {
  size_t done = 0;
  if constexpr (std::is_same_v<T, Half>) {
    const float factor = float(scale.factor), divisor = float(scale.divisor);
    if (input_count == 2 && scale.divisor == 1) {
      const Half *a = static_cast<const Half*>(inputs[0]), *b = static_cast<const Half*>(inputs[1]);
      for (; done + 8 <= count; done += 8) {
        __m256 partial = load8(a + done);
        op(partial, load8(b + done));
        store8(output + done, partial * factor);
      }
    }
    for (; done + 8 <= count; done += 8) {
      __m256 partial = load8(static_cast<const Half*>(inputs[0]) + done);
      for (int source = 1; source < input_count; ++source) {
        op(partial, load8(static_cast<const Half*>(inputs[source]) + done));
      }
      store8(output + done, partial * factor / divisor);
    }
  }
  combine_range(output, inputs, input_count, done, count, op, scale);
}

template <class T>
constexpr bool kHasLoad8 = std::is_same_v<T, float> || std::is_same_v<T, Half>;

template <class Out, class In>
HVD_AVX2 void convert_avx2(Out* output, const In* input, size_t count, double factor) {
  size_t done = 0;
  if constexpr (kHasLoad8<Out> && kHasLoad8<In>) {
    for (; done + 16 <= count; done += 16) {
      fetch_ahead(input + done), fetch_ahead(output + done);
      for (size_t i = done; i < done + 16; i += 8) store8(output + i, load8(input + i) * float(factor));
    }
  }
  convert_range(output, input, done, count, factor);
}

// Returns how many elements it has done: whole cache lines only.
template <class T>
HVD_AVX2 size_t trade_avx2(T* output, const T* a, const T* b, T* slot, const T* next, size_t count, float factor) {
  constexpr size_t kLine = 64 / sizeof(T), kAhead = 8 * kLine;
  size_t done = 0;
  for (; done + kLine <= count; done += kLine) {
    // Asking for the line to write it saves a second exchange with the core that has it.
    if (done + kAhead < count) asm volatile("prefetchw %0" : : "m"(slot[done + kAhead]));
    __builtin_prefetch(next + done + 2 * kAhead);
    for (size_t i = done; i < done + kLine; i += 8) store8(output + i, (load8(a + i) + load8(b + i)) * factor);
    auto* to = reinterpret_cast<__m256i*>(slot + done);
    auto* from = reinterpret_cast<const __m256i*>(next + done);
    _mm256_storeu_si256(to, _mm256_loadu_si256(from));
    _mm256_storeu_si256(to + 1, _mm256_loadu_si256(from + 1));
  }
  return done;
}
#endif

// For floats. Multiplying is exact for a power of two, and quicker.
Scale without_division(Scale scale) {
  return scale.divisor & (scale.divisor - 1) ? scale : Scale{scale.factor / double(scale.divisor), 1};
}

// Tensors travel as they are, floats also as halves, and integers also as int64.
template <class T, class Wire>
constexpr bool kTravelsAs = std::is_same_v<T, Wire> || (std::is_floating_point_v<T> && std::is_same_v<Wire, Half>) ||
                            (std::is_integral_v<T> && std::is_same_v<Wire, int64_t>);

}  // namespace

const char* use_simd([[maybe_unused]] bool wanted) {
#ifdef HVD_AVX2
  g_avx2 = wanted && __builtin_cpu_supports("avx2");  // every CPU with AVX2 has F16C
#endif
  return g_avx2 ? "avx2" : "portable";
}

void combine(void* output, const void* const* inputs, int input_count, size_t count, DType type, Combiner combiner,
             Scale scale) {
  visit(type, [&](auto element) {
    using T = decltype(element);
    if (!std::is_integral_v<T>) scale = without_division(scale);
    visit(combiner, [&](auto op) {
#ifdef HVD_AVX2
      if (g_avx2) return combine_avx2(static_cast<T*>(output), inputs, input_count, count, op, scale);
#endif
      combine_range(static_cast<T*>(output), inputs, input_count, 0, count, op, scale);
    });
  });
}

void convert(void* output, DType output_type, const void* input, DType input_type, size_t count, double factor) {
  if (output_type == input_type && factor == 1) {
    if (output != input && count) std::memmove(output, input, count * item_size(input_type));
    return;
  }
  visit(output_type, [&](auto out_element) {
    visit(input_type, [&](auto in_element) {
      using Out = decltype(out_element);
      using In = decltype(in_element);
      if constexpr (kTravelsAs<In, Out> || kTravelsAs<Out, In>) {
#ifdef HVD_AVX2
        if (g_avx2) return convert_avx2(static_cast<Out*>(output), static_cast<const In*>(input), count, factor);
#endif
        convert_range(static_cast<Out*>(output), static_cast<const In*>(input), 0, count, factor);
      } else {
        throw std::invalid_argument("no conversion between these types");
      }
    });
  });
}

void trade(void* output, const void* const* inputs, void* slot, const void* next, size_t count, DType type,
           Combiner combiner, Scale scale) {
  visit(type, [&](auto element) {
    using T = decltype(element);
    const T *a = static_cast<const T*>(inputs[0]), *b = static_cast<const T*>(inputs[1]);
    const T* from = static_cast<const T*>(next);
    T *result = static_cast<T*>(output), *to = static_cast<T*>(slot);
    size_t done = 0;
#ifdef HVD_AVX2
    if constexpr (kHasLoad8<T>) {
      const Scale quick = without_division(scale);
      if (g_avx2 && combiner == Combiner::kSum && quick.divisor == 1) {
        done = trade_avx2(result, a, b, to, from, count, float(quick.factor));
      }
    }
#endif
    // In blocks, so that the slot's lines are still in this core's cache when they are refilled.
    for (size_t part; (part = std::min(8192 / sizeof(T), count - done)) > 0; done += part) {
      const void* rest[2] = {a + done, b + done};
      combine(result + done, rest, 2, part, type, combiner, scale);
      std::memcpy(to + done, from + done, part * sizeof(T));
    }
  });
}

void fill_neutral(void* output, DType type, size_t count, Combiner combiner) {
  visit(type, [&](auto element) {
    using T = decltype(element);
    using Limits = std::numeric_limits<Wide<T>>;
    const Wide<T> highest = Limits::has_infinity ? Limits::infinity() : Limits::max();
    const Wide<T> lowest = Limits::has_infinity ? Wide<T>(-Limits::infinity()) : Limits::min();
    const Wide<T> neutral = combiner == Combiner::kMin   ? highest
                            : combiner == Combiner::kMax ? lowest
                                                         : Wide<T>(combiner == Combiner::kProduct);
    std::fill_n(static_cast<T*>(output), count, T(neutral));
  });
}

}  // namespace hvd
