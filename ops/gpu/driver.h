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
  int (*swap_capture_mode)(int*);
  int (*is_capturing)(void* stream, int*);
  int (*allocate)(char**, size_t);
  int (*allocate_pinned)(char**, size_t, unsigned flags);
  int (*free_pinned)(char*);
  int (*upload)(char* target, const void* source, size_t, void* stream);
  int (*copy)(char* target, const char* source, size_t, void* stream);
  int (*launch)(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared_bytes,
                void* stream, void** arguments, void**);
  int (*synchronize)(void* stream);
  int (*wait_event)(void* stream, void* event, unsigned flags);
  int (*create_event)(void**, unsigned flags);
  int (*record_event)(void* event, void* stream);
  int (*query_event)(void*);
  int (*synchronize_event)(void*);
  int (*milliseconds_between)(float*, void* first, void* second);
  int (*error_name)(int, const char**);

  void check(int status) const {
    if (!status) return;
    const char* name = nullptr;
    error_name(status, &name);
    throw std::runtime_error(name ? name : "CUDA error " + std::to_string(status));
  }
};

// While it lives, this thread's calls go to the context, and cannot spoil another thread's capture of a graph.
class CurrentContext {
 public:
  CurrentContext(const Driver& driver, void* context) : driver_(driver) {
    driver.check(driver.push_context(context));
    driver.swap_capture_mode(&capture_mode_);
  }
  CurrentContext(const CurrentContext&) = delete;
  ~CurrentContext() {
    void* context;
    driver_.swap_capture_mode(&capture_mode_);
    driver_.pop_context(&context);
  }

 private:
  static constexpr int kRelaxed = 2;

  const Driver& driver_;
  int capture_mode_ = kRelaxed;
};

}  // namespace hvd::gpu
