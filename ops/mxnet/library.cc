#include "mxnet/library.h"

#include <string>

namespace hvd {

void bind_mxnet(int version, const std::function<void*(const char*)>& lookup) {
  const auto find = [&](auto& function, const char* name, bool required = true) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(lookup(name));
    if (required && !function) throw std::invalid_argument(std::string("MXNet lacks the function for ") + name);
  };
  g_mx.version = version;
  find(g_mx.push, "push");
  find(g_mx.shallow_copy, "shallow_copy");
  find(g_mx.free, "free");
  find(g_mx.shape, "shape");
  find(g_mx.dtype, "dtype");
  find(g_mx.storage_type, "storage_type");
  find(g_mx.context, "context");
  find(g_mx.data, "data");
  find(g_mx.to_dlpack, "to_dlpack");
  find(g_mx.free_dlpack, "free_dlpack");
  find(g_mx.last_error, "last_error");
  find(g_mx.is_fresh, "is_fresh");
  find(g_mx.set_fresh, "set_fresh");
  find(g_mx.chunk_is_blocked, "chunk_is_blocked", false);
  find(g_mx.unblock_chunk, "unblock_chunk", g_mx.chunk_is_blocked != nullptr);
  find(g_mx.unblocked_copy, "unblocked_copy", g_mx.chunk_is_blocked != nullptr);
}

}  // namespace hvd
