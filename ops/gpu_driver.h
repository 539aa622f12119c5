// The calls of CUDA's driver that native code makes. Python supplies their addresses.
#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>

namespace hvd::gpu {

// As in backends/nccl/cuda.py.
struct Driver {
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*allocate)(char**, size_t);
  int (*upload)(char* target, const void* source, size_t, void* stream);
  int (*launch)(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                void* stream, void** arguments, void**);
  int (*synchronize)(void* stream);
};

inline void check(int status) {
  if (status) throw std::runtime_error("CUDA error " + std::to_string(status) + " in kvstore_hvd's kernels");
}

class CurrentContext {
 public:
  CurrentContext(const Driver& driver, void* context) : driver_(driver) { check(driver.push_context(context)); }
  CurrentContext(const CurrentContext&) = delete;
  ~CurrentContext() {
    void* context;
    driver_.pop_context(&context);
  }

 private:
  const Driver& driver_;
};

}  // namespace hvd::gpu
