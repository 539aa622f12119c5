// PowerSGD's three passes over a matrix M = gradient + error. Each sum has a fixed order, so the vector and
// portable forms give the same bits.
#pragma once

#include <cstddef>

namespace hvd::powersgd {

// A few neighbouring rows of M.
template <class Real>
struct Rows {
  const Real* gradient;
  Real* error;
  size_t count, width;
};

// A factor's `rank` vectors, which lie `stride` elements apart. For P, `data` is at the first of the rows.
template <class Real>
struct Factor {
  Real* data;
  size_t rank, stride;
};

// The passes take this many vectors at once. A factor's memory is padded with zeros to a multiple of it.
constexpr size_t kVectorsAtOnce = 4;

// P = M Q
template <class Real>
void multiply(Rows<Real> m, Factor<Real> q, Factor<Real> p);

// Q += M^T P
template <class Real>
void add_transposed_product(Rows<Real> m, Factor<Real> p, Factor<Real> q);

// error = M - P own_q^T, and result = P q^T. The result may take the gradient's place.
template <class Real>
void split(Rows<Real> m, Factor<Real> p, Factor<Real> own_q, Factor<Real> q, Real* result);

}  // namespace hvd::powersgd
