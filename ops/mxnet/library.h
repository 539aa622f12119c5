// MXNet's functions, which are reached only through addresses that Python supplies.
#pragma once

#include <cstdint>
#include <functional>
#include <stdexcept>

namespace hvd {

using ArrayHandle = void*;

struct Context {
  int32_t type, id;
};

// An NDArray returned by value. The destructor makes the compiler return it through a hidden
// pointer, as MXNet does; MXNDArrayFree runs the real one.
struct OpaqueArray {
  alignas(16) char bytes[2048];
  ~OpaqueArray() {}
};

// The head of DLPack's DLManagedTensor.
struct DlpackTensor {
  char* data;
};

struct Mxnet {
  int version;
  int (*push)(void* run, void* parameter, void (*deleter)(void*), const Context*, ArrayHandle* reads, int,
              ArrayHandle* writes, int, const int* property, int priority, const char* name, bool wait);
  int (*shallow_copy)(ArrayHandle, ArrayHandle*);
  int (*free)(ArrayHandle);
  int (*shape)(ArrayHandle, int* ndim, const int64_t** dims);
  int (*dtype)(ArrayHandle, int*);
  int (*storage_type)(ArrayHandle, int*);
  int (*context)(ArrayHandle, int* type, int* id);
  int (*data)(ArrayHandle, char**);
  int (*to_dlpack)(ArrayHandle, DlpackTensor**);
  int (*free_dlpack)(DlpackTensor*);
  const char* (*last_error)();
  int (*is_fresh)(ArrayHandle, int*);
  int (*set_fresh)(ArrayHandle, int);
  // For oneDNN's blocked layouts; builds without oneDNN lack them.
  bool (*chunk_is_blocked)(void* chunk);
  void (*unblock_chunk)(void* chunk);
  OpaqueArray (*unblocked_copy)(ArrayHandle);
};
inline Mxnet g_mx;

// `lookup` gives a function's address by the names in library.cc, or null.
void bind_mxnet(int version, const std::function<void*(const char*)>& lookup);

inline void check(int status) {
  if (status != 0) throw std::runtime_error(g_mx.last_error());
}

}  // namespace hvd
