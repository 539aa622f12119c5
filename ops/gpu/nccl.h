// The calls of NCCL that a launch makes. Python supplies their addresses, and makes the communicators.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace hvd::gpu {

// As backends/nccl/program.py writes it. Types and reductions have NCCL's numbers.
struct Call {
  enum Method : int64_t { kAllreduce, kReduceScatter, kReduce, kBroadcast, kAllgather, kSend, kReceive };
  static constexpr int64_t kNone = -1;

  Method method;
  int64_t slot, link;
  int64_t send, receive;  // offsets, or kNone where this rank has no part
  int64_t count, type, reduction, peer;
};

// As in backends/nccl/api.py.
struct Nccl {
  static constexpr int kInProgress = 7;  // with NCCL_COMM_BLOCKING=0, a call may go on after it has returned

  int (*group_start)();
  int (*group_end)();
  int (*allreduce)(const void*, void*, size_t, int type, int reduction, void* comm, void* stream);
  int (*reduce_scatter)(const void*, void*, size_t, int type, int reduction, void* comm, void* stream);
  int (*reduce)(const void*, void*, size_t, int type, int reduction, int root, void* comm, void* stream);
  int (*broadcast)(const void*, void*, size_t, int type, int root, void* comm, void* stream);
  int (*allgather)(const void*, void*, size_t, int type, void* comm, void* stream);
  int (*send)(const void*, size_t, int type, int peer, void* comm, void* stream);
  int (*receive)(void*, size_t, int type, int peer, void* comm, void* stream);
  int (*state)(void* comm, int*);
  const char* (*error_string)(int);
  const char* (*last_error)(void*);  // null before NCCL 2.13

  int make(const Call& call, const void* source, void* target, void* comm, void* stream) const {
    const auto count = size_t(call.count);
    const int type = int(call.type), reduction = int(call.reduction), peer = int(call.peer);
    switch (call.method) {
      case Call::kAllreduce: return allreduce(source, target, count, type, reduction, comm, stream);
      case Call::kReduceScatter: return reduce_scatter(source, target, count, type, reduction, comm, stream);
      case Call::kReduce: return reduce(source, target, count, type, reduction, peer, comm, stream);
      case Call::kBroadcast: return broadcast(source, target, count, type, peer, comm, stream);
      case Call::kAllgather: return allgather(source, target, count, type, comm, stream);
      case Call::kSend: return send(source, count, type, peer, comm, stream);
      default: return receive(target, count, type, peer, comm, stream);
    }
  }

  void check(int status) const {
    if (status == 0 || status == kInProgress) return;
    const std::string detail = last_error ? last_error(nullptr) : "";
    throw std::runtime_error("NCCL says: " + std::string(error_string(status)) +
                             (detail.empty() ? "" : " (" + detail + ")") + ". Set NCCL_DEBUG=WARN for its own account.");
  }
};

}  // namespace hvd::gpu
