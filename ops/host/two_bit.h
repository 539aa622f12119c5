// An allreduce under 2bit compression with error feedback.
//
// Each value becomes +threshold, -threshold or 0, and what that leaves over is added to the next one. Its code is
// 2, 0 or 1, which can be summed on the way: the sums of n ranks' codes travel in the bits that 2n needs.
// One more code after each tensor tells of an overflow, which AMP must still see. That makes the whole result
// NaN, and the rank where it happened keeps its residuals.
#pragma once

#include "host/flow.h"

namespace hvd {

std::unique_ptr<Flow> two_bit_flow(Transfer& transfer, const Recipe& recipe, size_t ranks);

}  // namespace hvd
