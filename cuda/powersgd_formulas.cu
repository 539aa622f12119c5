// The small parts of PowerSGD, which ops/powersgd/powersgd.h explains. The host loops and the GPU's kernels
// both compile this file. Follows formulas.cu.
#pragma once

namespace hvd {

// Noise below 2^-14, for one element of the vector that a step starts from. It is all there is at the first
// step. Later it keeps a vector from staying zero, or at right angles to the gradients, for ever.
HVD_FORMULA float start_noise(unsigned vector, unsigned element) {
  unsigned bits = element * 0x9e3779b1u + (vector + 1) * 0x7feb352du;
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return float(int(bits ^ bits >> 16)) * 0x1p-45f;
}

// What scales a vector with this sum of squares to length 1. A vector of zeros stays.
HVD_FORMULA double unit_scale(double squares) { return squares > 0 ? 1 / sqrt(squares) : 0; }

// Gram-Schmidt on the vectors' dot products. Both arrays are the lower triangles of `rank` x `rank` matrices.
// Row k of `weights` combines the vectors 0 to k into the k-th orthonormal one. It is zero for a vector that
// has little but rounding errors outside the span of those before it. Returns false if a vector is not finite.
HVD_FORMULA bool find_orthonormal_weights(const double* dots, double* weights, long long rank) {
  for (long long k = 0; k < rank; ++k) {
    const double* own_dots = dots + k * rank;
    double* own = weights + k * rank;
    double rest = own_dots[k];
    if (rest * 0 != 0) return false;
    for (long long b = 0; b <= k; ++b) own[b] = b == k;
    for (long long a = 0; a < k; ++a) {
      double along = 0;
      for (long long b = 0; b <= a; ++b) along += weights[a * rank + b] * own_dots[b];
      for (long long b = 0; b <= a; ++b) own[b] -= along * weights[a * rank + b];
      rest -= along * along;
    }
    const double scale = rest > 1e-10 * own_dots[k] ? unit_scale(rest) : 0;
    for (long long b = 0; b <= k; ++b) own[b] *= scale;
  }
  return true;
}

// Applies the weights in place to one element of each vector. `first` is that of vector 0.
template <class Real>
HVD_FORMULA void apply_weights(const double* weights, long long rank, Real* first, long long length) {
  for (long long k = rank - 1; k >= 0; --k) {
    double total = 0;
    for (long long b = 0; b <= k; ++b) total += weights[k * rank + b] * first[b * length];
    first[k * length] = Real(total);
  }
}

}  // namespace hvd
