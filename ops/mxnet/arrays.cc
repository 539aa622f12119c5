#include "mxnet/arrays.h"

#include <cstring>
#include <numeric>

namespace hvd {
namespace {

constexpr int kGpuContext = 2, kDenseStorage = 0;

bool in_one_chunk(ArrayHandle a, ArrayHandle b) { return chunk_of(a) == chunk_of(b); }

}  // namespace

void keep_distinct(Handles& arrays) {
  if (arrays.size() < 2) return;
  std::sort(arrays.begin(), arrays.end(), by_chunk);
  arrays.erase(std::unique(arrays.begin(), arrays.end(), in_one_chunk), arrays.end());
}

void add_distinct(Handles& arrays, const Handles& more) {
  Handles all(arrays.get_allocator());
  all.reserve(arrays.size() + more.size());
  std::set_union(arrays.begin(), arrays.end(), more.begin(), more.end(), std::back_inserter(all), by_chunk);
  arrays.swap(all);
}

bool is_blocked(ArrayHandle array) { return g_mx.chunk_is_blocked && g_mx.chunk_is_blocked(chunk_of(array)); }

void unblock(ArrayHandle array) {
  if (is_blocked(array)) g_mx.unblock_chunk(chunk_of(array));
}

// On a blocked array MXNDArrayGetData would wait for the engine, and so for this very op. Where the
// layout cannot be known, the slower DLPack export at least fails.
char* address_of(ArrayHandle array) {
  if (g_mx.chunk_is_blocked || describe_array(array).device != kCpu) {
    char* data;
    check(g_mx.data(array, &data));
    return data;
  }
  DlpackTensor* tensor;
  check(g_mx.to_dlpack(array, &tensor));
  char* data = tensor->data;
  g_mx.free_dlpack(tensor);
  return data;
}

ArrayHandle own_handle(ArrayHandle array) {
  ArrayHandle copy;
  check(g_mx.shallow_copy(array, &copy));
  return copy;
}

ArrayHandle unblocked_copy(ArrayHandle array) {
  return new (::operator new(sizeof(OpaqueArray))) OpaqueArray(g_mx.unblocked_copy(array));
}

int64_t size_if(ArrayHandle array, DType type, int64_t device) {
  const ArrayFacts facts = describe_array(array);
  int code, ndim;
  const int64_t* dims;
  check(g_mx.dtype(array, &code));
  check(g_mx.shape(array, &ndim, &dims));
  const int64_t size = std::accumulate(dims, dims + std::max(ndim, 0), int64_t(1), std::multiplies<>());
  return facts.storage_type == kDenseStorage && facts.device == device && DType(code) == type ? size : -1;
}

ArrayFacts describe_array(ArrayHandle array) {
  int storage_type, context_type, context_id;
  check(g_mx.storage_type(array, &storage_type));
  check(g_mx.context(array, &context_type, &context_id));
  return {storage_type, context_type == kGpuContext ? context_id : kCpu, chunk_of(array)};
}

bool take_fresh_marks(const Handles& arrays) {
  for (ArrayHandle array : arrays) {
    int fresh;
    check(g_mx.is_fresh(array, &fresh));
    if (!fresh) return false;
  }
  for (ArrayHandle array : arrays) check(g_mx.set_fresh(array, 0));
  return true;
}

bool can_receive(ArrayHandle output, ArrayHandle input) {
  const auto layout = [](ArrayHandle array) {
    int type, ndim;
    const int64_t* dims;
    check(g_mx.dtype(array, &type));
    check(g_mx.shape(array, &ndim, &dims));
    return std::pair(type, std::vector<int64_t>(dims, dims + std::max(ndim, 0)));
  };
  const ArrayFacts to = describe_array(output), from = describe_array(input);
  return to.storage_type == kDenseStorage && from.storage_type == kDenseStorage && to.device == from.device &&
         (output == input || to.variable != from.variable) && layout(output) == layout(input);
}

DenseArray dense_array(ArrayHandle array) {
  int type, ndim;
  const int64_t* dims;
  check(g_mx.dtype(array, &type));
  check(g_mx.shape(array, &ndim, &dims));
  return {address_of(array), DType(type), {dims, dims + std::max(ndim, 0)}};
}

void free_array(ArrayHandle array) { g_mx.free(array); }

bool read_blocked(ArrayHandle array, char* target, size_t bytes) {
  if (!is_blocked(array)) return false;
  const std::unique_ptr<void, void (*)(ArrayHandle)> copy(unblocked_copy(array), free_array);
  std::memcpy(target, address_of(copy.get()), bytes);
  return true;
}

Description::Description(const Handles& inputs, std::pmr::memory_resource* memory) : words(memory), rows(memory) {
  rows.reserve(inputs.size());
  for (ArrayHandle input : inputs) {
    const ArrayFacts facts = describe_array(input);
    if (facts.storage_type != kDenseStorage) {
      throw SparseArrayError("This operation takes dense arrays. Convert with tostype('default').");
    }
    int code, ndim;
    const int64_t* dims;
    check(g_mx.dtype(input, &code));
    check(g_mx.shape(input, &ndim, &dims));
    int64_t bytes = int64_t(item_size(DType(code)));
    if (!bytes) throw UnsupportedTypeError("This array's type cannot be exchanged. Cast it with astype().");
    if (ndim < 0 || !facts.variable) throw std::invalid_argument("This array has no shape yet. Give it one first.");
    for (int i = 0; i < ndim; ++i) bytes *= std::max<int64_t>(dims[i], 0);
    words.insert(words.end(), {code, facts.device, ndim});
    words.insert(words.end(), dims, dims + ndim);
    rows.push_back({nullptr, nullptr, bytes, DType(code), facts.device});
  }
}

HeldArrays::HeldArrays(const Handles& arrays) : gpu_addresses_(arrays.size()) {
  for (ArrayHandle array : arrays) handles.push_back(array ? own_handle(array) : nullptr);
  std::remove_copy(handles.begin(), handles.end(), std::back_inserter(distinct), nullptr);
  keep_distinct(distinct);
}

HeldArrays::~HeldArrays() {
  for (ArrayHandle array : handles) {
    if (array) g_mx.free(array);
  }
}

char* HeldArrays::address(size_t index, int64_t device) {
  const ArrayHandle array = handles[index];
  if (!array || gpu_addresses_[index]) return gpu_addresses_[index];
  if (device != kCpu) return gpu_addresses_[index] = address_of(array);
  unblock(array);
  return address_of(array);
}

}  // namespace hvd
