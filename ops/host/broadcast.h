// A broadcast as a flow: the bytes of all tensors, whatever their types.
#pragma once

#include "host/stream.h"

namespace hvd {

// It rewrites the transfer's rows.
inline std::unique_ptr<Flow> broadcast_flow(Transfer& transfer, const Root& root) {
  for (Row& row : transfer.rows) {
    row.type = DType::kUint8;
    if (!root.is_own) row.input = nullptr;
  }
  auto flow = std::make_unique<Stream>(transfer.rows, Recipe{DType::kUint8, DType::kUint8, Combiner::kSum, 1, {}});
  flow->root = root;
  return flow;
}

}  // namespace hvd
