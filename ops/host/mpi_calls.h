// The few MPI calls made without the GIL. MPICH's handles are ints and Open MPI's are pointers;
// both travel in one register, so one signature serves both.
#pragma once

#include <stdexcept>
#include <string>

#include "wait.h"

namespace hvd::mpi {

using Handle = uintptr_t;
using Request = uintptr_t;

struct Library {
  int (*isend)(const void*, int count, Handle type, int peer, int tag, Handle comm, Request*);
  decltype(isend) issend;
  int (*irecv)(void*, int count, Handle type, int peer, int tag, Handle comm, Request*);
  int (*test)(Request*, int* done, void* status);
  Handle byte;
};
inline Library library;

// A call moves a transfer on by only one fragment or step, so one for each sleep would crawl.
constexpr int kCallsBetweenSleeps = 4;

inline void check(int code) {
  if (code != 0) throw std::runtime_error("an MPI call failed with error code " + std::to_string(code));
}

// A synchronous send ends only once the peer has begun to receive it.
inline Request send(const void* from, size_t bytes, int peer, int tag, Handle comm, bool is_synchronous) {
  Request request = 0;
  check((is_synchronous ? library.issend : library.isend)(from, int(bytes), library.byte, peer, tag, comm, &request));
  return request;
}

inline Request receive(void* to, size_t bytes, int peer, int tag, Handle comm) {
  Request request = 0;
  check(library.irecv(to, int(bytes), library.byte, peer, tag, comm, &request));
  return request;
}

inline bool test(Request* request) {
  int done = 0;
  int64_t status[16];  // larger than any library's MPI_Status
  check(library.test(request, &done, status));
  return done != 0;
}

inline void wait(Request* request) {
  poll_until([&] {
    bool done = false;
    for (int call = 0; call < kCallsBetweenSleeps && !done; ++call) done = test(request);
    return done;
  });
}

}  // namespace hvd::mpi
