#include "powersgd/products.h"

#include <cstring>
#include <type_traits>

#include "host/kernels.h"

namespace hvd::powersgd {
namespace {

constexpr size_t kK = kVectorsAtOnce;

// Calls loop(number of rows as a constant, first row, first vector). Taking several rows at once spares
// loads of Q, which is too large for the first-level cache.
template <size_t kRows, class Loop>
void each_block(size_t rows, size_t rank, Loop loop) {
  with_simd([=] {
    size_t row = 0;
    for (; row + kRows <= rows; row += kRows) {
      for (size_t k = 0; k < rank; k += kK) loop(std::integral_constant<size_t, kRows>(), row, k);
    }
    for (; row < rows; ++row) {
      for (size_t k = 0; k < rank; k += kK) loop(std::integral_constant<size_t, 1>(), row, k);
    }
  });
}

template <size_t kRows, class Real>
inline void multiply_block(const Real* gradient, const Real* error, size_t width, const Real* q, Real* p, size_t height) {
  typedef Real Lanes __attribute__((vector_size(32), aligned(sizeof(Real)), may_alias));
  constexpr size_t kLanes = sizeof(Lanes) / sizeof(Real);
  Lanes sums[kRows][kK] = {};
  size_t j = 0;
  for (; j + kLanes <= width; j += kLanes) {
    for (size_t i = 0; i < kRows; ++i) {
      const Lanes m = *(const Lanes*)(gradient + i * width + j) + *(const Lanes*)(error + i * width + j);
      for (size_t k = 0; k < kK; ++k) sums[i][k] += m * *(const Lanes*)(q + k * width + j);
    }
  }
  Real lanes[kRows][kK][kLanes];
  std::memcpy(lanes, sums, sizeof lanes);
  for (size_t i = 0; i < kRows; ++i) {
    for (size_t k = 0; k < kK; ++k) {
      Real total = 0;
      for (Real lane : lanes[i][k]) total += lane;
      for (size_t at = j; at < width; ++at) total += (gradient[i * width + at] + error[i * width + at]) * q[k * width + at];
      p[k * height + i] = total;
    }
  }
}

template <size_t kRows, class Real>
struct Elements {
  Elements(const Real* p, size_t height) {
    for (size_t i = 0; i < kRows; ++i) {
      for (size_t k = 0; k < kK; ++k) of[i][k] = p[k * height + i];
    }
  }
  Real of[kRows][kK];
};

template <size_t kRows, class Real>
inline void add_block(const Real* gradient, const Real* error, size_t width, Elements<kRows, Real> p, Real* q) {
#pragma GCC ivdep
  for (size_t j = 0; j < width; ++j) {
    Real m[kRows];
    for (size_t i = 0; i < kRows; ++i) m[i] = gradient[i * width + j] + error[i * width + j];
    for (size_t k = 0; k < kK; ++k) {
      Real total = q[k * width + j];
      for (size_t i = 0; i < kRows; ++i) total += m[i] * p.of[i][k];
      q[k * width + j] = total;
    }
  }
}

template <bool kIsFirst, size_t kRows, class Real>
inline void split_block(const Real* gradient, Real* error, size_t width, Elements<kRows, Real> p, const Real* own_q,
                        const Real* q, Real* result) {
#pragma GCC ivdep
  for (size_t j = 0; j < width; ++j) {
    for (size_t i = 0; i < kRows; ++i) {
      const size_t at = i * width + j;
      Real sent = p.of[i][0] * own_q[j], total = p.of[i][0] * q[j];
      for (size_t k = 1; k < kK; ++k) {
        sent += p.of[i][k] * own_q[k * width + j];
        total += p.of[i][k] * q[k * width + j];
      }
      error[at] = (kIsFirst ? gradient[at] + error[at] : error[at]) - sent;
      result[at] = kIsFirst ? total : result[at] + total;
    }
  }
}

}  // namespace

template <class Real>
void multiply(Rows<Real> m, Factor<Real> q, Factor<Real> p) {
  each_block<2>(m.count, p.rank, [=](auto rows, size_t row, size_t k) {
    const size_t at = row * m.width;
    multiply_block<rows>(m.gradient + at, m.error + at, m.width, q.data + k * q.stride, p.data + k * p.stride + row,
                         p.stride);
  });
}

template <class Real>
void add_transposed_product(Rows<Real> m, Factor<Real> p, Factor<Real> q) {
  each_block<4>(m.count, p.rank, [=](auto rows, size_t row, size_t k) {
    const size_t at = row * m.width;
    add_block<rows, Real>(m.gradient + at, m.error + at, m.width, {p.data + k * p.stride + row, p.stride},
                          q.data + k * q.stride);
  });
}

template <class Real>
void split(Rows<Real> m, Factor<Real> p, Factor<Real> own_q, Factor<Real> q, Real* result) {
  each_block<2>(m.count, p.rank, [=](auto rows, size_t row, size_t k) {
    const size_t at = row * m.width;
    const Elements<rows, Real> elements(p.data + k * p.stride + row, p.stride);
    const Real *own = own_q.data + k * q.stride, *summed = q.data + k * q.stride;
    if (k == 0) split_block<true>(m.gradient + at, m.error + at, m.width, elements, own, summed, result + at);
    else split_block<false>(m.gradient + at, m.error + at, m.width, elements, own, summed, result + at);
  });
}

template void multiply(Rows<float>, Factor<float>, Factor<float>);
template void multiply(Rows<double>, Factor<double>, Factor<double>);
template void add_transposed_product(Rows<float>, Factor<float>, Factor<float>);
template void add_transposed_product(Rows<double>, Factor<double>, Factor<double>);
template void split(Rows<float>, Factor<float>, Factor<float>, Factor<float>, float*);
template void split(Rows<double>, Factor<double>, Factor<double>, Factor<double>, double*);

}  // namespace hvd::powersgd
