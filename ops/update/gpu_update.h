// Launches cuda/update.cu. Python compiles the kernels.
#pragma once

#include <map>

#include "gpu/device.h"
#include "queue/transfer.h"

namespace hvd::gpu {

// Before a device's first update. Its `stream` is for those that no exchange carries.
void bind_device(int64_t number, std::shared_ptr<Device> device, void* stream);
// One kernel, or LAMB's three.
void bind_kernels(int64_t device, Formula formula, DType type, std::vector<void*> kernels);

// Where a transfer's rows lie in the fusion buffer. For a shard, its new weights go there.
struct Places {
  char* base = nullptr;
  std::vector<int64_t> offsets;
  bool hold_sums = false, are_half = false;
};

// Whether all uses have an update, and its numbers.
bool can_update(const Transfer& transfer);
// For LAMB's norms.
size_t update_scratch_bytes(const Transfer& transfer);
// The device must be current. Nothing waits.
void launch_updates(const Transfer& transfer, const Places& places, void* stream, char* scratch);
// From gradients that hold their sums. It waits for the kernels, and returns their error or "".
std::string update_alone(const Use& use);

}  // namespace hvd::gpu
