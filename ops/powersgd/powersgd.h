// An allreduce under PowerSGD (Vogels, Karimireddy and Jaggi, 2019), with error feedback and a warm start.
//
// A tensor is a matrix with a row for each index of its first dimension. With M = gradient + error:
//
//   P = M Q, summed over the ranks and made orthonormal
//   Q = M^T P, summed over the ranks
//   result = P Q^T, and error = M - P (this rank's share of Q)^T
//
// A matrix's residual holds its error, and below that the vectors of the last Q, at length 1. It starts as
// zeros, and is float32 for a 16-bit gradient. The result follows from the two sums alone, so it has the same
// bits on all ranks even if one has missed steps and starts from an older Q.
//
// A value that is not finite reaches the sums. The whole result is then NaN, and no rank changes that
// residual, which only the last pass writes.
#pragma once

#include "host/route.h"

namespace hvd::powersgd {

// For each row of the transfer: its height and the rank of its factors, or nothing if it travels whole.
using Shapes = std::vector<std::vector<int64_t>>;

// For the rows of the recipe's type. All their Ps travel in one sum, and all their Qs in another.
void allreduce(Route& route, Transfer& transfer, const Recipe& recipe, const Shapes& shapes);

}  // namespace hvd::powersgd
