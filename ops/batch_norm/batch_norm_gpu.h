// Launches cuda/batch_norm.cu. The sums cross in pinned memory, which the kernels use directly.
#pragma once

#include <utility>

#include "batch_norm/batch_norm.h"
#include "gpu/driver.h"

namespace hvd::batch_norm {

// For one pass at a time, of one type on one GPU. backends/nccl/batch_norm.py makes it, and never frees it.
struct Workspace {
  gpu::Driver driver;
  void *context, *stream;
  void *measure_channels, *fold_rows, *finish_channels, *apply_lines;
  char *scratch[2], *pinned;
  int64_t most_threads, most_channels;
};

// As the host's loops. Each returns when its kernels have ended.
void measure(const Workspace& workspace, const Pass& pass, double* two_rows);
void apply(const Workspace& workspace, const Pass& pass, const double* sums);

// Layers on parallel branches run at the same time, so each pass borrows an idle workspace, or has one made.
class Loan {
 public:
  Loan(const Pass& pass, Workspace (*make)(const Pass&));
  Loan(const Loan&) = delete;
  ~Loan();

  Workspace workspace;

 private:
  const std::pair<int64_t, int64_t> device_and_type_;
};

}  // namespace hvd::batch_norm
