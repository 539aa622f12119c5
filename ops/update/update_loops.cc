#include "update/update_loops.h"

#include <algorithm>
#include <numeric>

#include "host/kernels.h"

namespace hvd {
namespace {

constexpr size_t kBlock = 1024, kLanes = 8;

template <Formula kFormula, class T>
inline void update_range(const T* gradient, T* weight, char* const (&memory)[3], size_t count, const Coefficients c) {
  T *first = reinterpret_cast<T*>(memory[0]), *second = reinterpret_cast<T*>(memory[1]);
  T* third = reinterpret_cast<T*>(memory[2]);
  constexpr unsigned kStates = state_count(kFormula);
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) {
    T states[3] = {kStates > 0 ? first[i] : 0, kStates > 1 ? second[i] : 0, kStates > 2 ? third[i] : 0};
    const T result = updated<kFormula>(weight[i], gradient[i], states, c);
    if (kFormula != Formula::kLamb) weight[i] = result;
    if (kStates > 0) first[i] = states[0];
    if (kStates > 1) second[i] = states[1];
    if (kStates > 2) third[i] = states[2];
  }
}

template <class T>
inline void update_range(const Operands& at, const T* gradient, T* weight, size_t count, const Coefficients& c) {
  switch (at.formula) {
#define HVD_CASE(name) \
  case Formula::name: return update_range<Formula::name>(gradient, weight, at.states, count, c)
    HVD_CASE(kSgd);
    HVD_CASE(kMomentum);
    HVD_CASE(kNesterov);
    HVD_CASE(kAdam);
    HVD_CASE(kAdaGrad);
    HVD_CASE(kRmsProp);
    HVD_CASE(kCenteredRmsProp);
    HVD_CASE(kLamb);
#undef HVD_CASE
  }
}

// In a fixed number of lanes, so that the order of the additions does not depend on the instruction set.
template <class T>
inline void add_squares(double (&lanes)[kLanes], const T* values, size_t count) {
  size_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    for (size_t lane = 0; lane < kLanes; ++lane) lanes[lane] += double(values[i + lane]) * double(values[i + lane]);
  }
  for (; i < count; ++i) lanes[i % kLanes] += double(values[i]) * double(values[i]);
}

// The directions are computed twice, which is quicker than keeping them and needs no memory.
template <class T>
inline void finish_lamb(T* weight, const T* mean, const T* variance, size_t count, const Coefficients c) {
  double weights[kLanes] = {}, directions[kLanes] = {};
  T block[kBlock];
  for (size_t begin = 0; begin < count; begin += kBlock) {
    const size_t part = std::min(kBlock, count - begin);
    for (size_t i = 0; i < part; ++i) block[i] = lamb_direction(weight[begin + i], mean[begin + i], variance[begin + i], c);
    add_squares(weights, weight + begin, part);
    add_squares(directions, block, part);
  }
  const T rate = lamb_rate(std::accumulate(weights, weights + kLanes, 0.0),
                           std::accumulate(directions, directions + kLanes, 0.0), c);
#pragma GCC ivdep
  for (size_t i = 0; i < count; ++i) weight[i] -= rate * lamb_direction(weight[i], mean[i], variance[i], c);
}

template <class T>
inline void update_all(const Operands& all, size_t count, const Coefficients& c) {
  const bool is_lamb = all.formula == Formula::kLamb;
  const auto as_numbers = [](char* memory) { return reinterpret_cast<T*>(memory); };
  if (!all.master) update_range(all, reinterpret_cast<const T*>(all.gradient), as_numbers(all.weight), count, c);
  for (size_t begin = 0; all.master && begin < count; begin += kBlock) {
    const Operands at = all.from(begin, begin);
    const size_t part = std::min(kBlock, count - begin);
    T gradient[kBlock];
    convert(gradient, DType::kFloat32, at.gradient, at.type, part, 1);
    update_range(at, gradient, as_numbers(at.master), part, c);
    if (!is_lamb) convert(at.weight, at.type, at.master, DType::kFloat32, part, 1);
  }
  if (!is_lamb) return;
  T* const weight = as_numbers(all.master ? all.master : all.weight);
  finish_lamb(weight, as_numbers(all.states[0]), as_numbers(all.states[1]), count, c);
  if (all.master) convert(all.weight, all.type, all.master, DType::kFloat32, count, 1);
}

#ifdef HVD_AVX2
HVD_AVX2 void update_all_avx2(const Operands& all, size_t count, const Coefficients& c) { update_all<float>(all, count, c); }
#endif

}  // namespace

Operands Operands::from(size_t element, size_t state_element) const {
  const size_t item = item_size(type), state_offset = state_element * (master ? sizeof(float) : item);
  const auto moved = [&](char* memory) { return memory ? memory + state_offset : nullptr; };
  return {formula, type, gradient + element * item, weight + element * item, moved(master),
          {moved(states[0]), moved(states[1]), moved(states[2])}};
}

void apply_update(const Operands& operands, size_t count, const Coefficients& coefficients) {
  if (operands.type == DType::kFloat64) return update_all<double>(operands, count, coefficients);
#ifdef HVD_AVX2
  if (g_avx2) return update_all_avx2(operands, count, coefficients);
#endif
  update_all<float>(operands, count, coefficients);
}

}  // namespace hvd
