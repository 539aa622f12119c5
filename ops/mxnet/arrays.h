// What can be known of MXNet's arrays through their handles, and how their memory is reached.
#pragma once

#include <optional>

#include "mxnet/library.h"
#include "queue/use.h"

namespace hvd {

using Handles = std::pmr::vector<ArrayHandle>;

// An NDArray starts with the pointer to its chunk, which owns the memory and the engine variable.
inline void* chunk_of(ArrayHandle array) { return *static_cast<void**>(array); }
inline bool by_chunk(ArrayHandle a, ArrayHandle b) { return std::less<void*>()(chunk_of(a), chunk_of(b)); }

// The engine takes each variable once, and views of one array share theirs.
void keep_distinct(Handles& arrays);
// For two that `keep_distinct` has ordered.
void add_distinct(Handles& arrays, const Handles& more);

ArrayHandle own_handle(ArrayHandle array);
// For an array in the plain layout.
char* address_of(ArrayHandle array);
// The elements of a dense array of this type on this device, or -1 for any other.
int64_t size_if(ArrayHandle array, DType type, int64_t device);

// oneDNN keeps some arrays in a blocked layout. Only an op that writes one may undo that in place.
bool is_blocked(ArrayHandle array);
void unblock(ArrayHandle array);
ArrayHandle unblocked_copy(ArrayHandle array);

struct ArrayFacts {
  int storage_type;
  int64_t device;
  void* variable;  // the same for all views of one array
};
ArrayFacts describe_array(ArrayHandle array);

// Whether both are dense, alike in type, shape and device, and the same array or without shared memory.
bool can_receive(ArrayHandle output, ArrayHandle input);

// For arrays that no op is using, in the plain layout.
struct DenseArray {
  char* data;
  DType type;
  std::vector<int64_t> shape;
};
DenseArray dense_array(ArrayHandle array);
void free_array(ArrayHandle array);
// For an array that no op is writing. If it has a blocked layout, copies its values and returns true.
bool read_blocked(ArrayHandle array, char* target, size_t bytes);
// If backward has written the gradients of all, it marks them stale and returns true.
bool take_fresh_marks(const Handles& arrays);

struct SparseArrayError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};
struct UnsupportedTypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// What a use says and knows of its inputs before it has their addresses.
struct Description {
  explicit Description(const Handles& inputs, std::pmr::memory_resource* memory = std::pmr::get_default_resource());

  std::pmr::vector<int64_t> words;  // of a signature, for each tensor
  std::pmr::vector<Row> rows;
};

// Handles of our own, where some may be null. Making and checking them costs more than the rest of a push.
struct HeldArrays {
  explicit HeldArrays(const Handles& arrays);
  HeldArrays(const HeldArrays&) = delete;
  ~HeldArrays();

  // Within an op that writes them all. A blocked layout is undone.
  char* address(size_t index, int64_t device);

  Handles handles;
  Handles distinct;                        // one for each engine variable, in their order
  std::string checked_for;                 // the rows and formulas that they were last found to fit
  std::optional<Description> description;  // once they have been pushed as inputs

 private:
  std::vector<char*> gpu_addresses_;  // only oneDNN moves a dense array's memory
};

}  // namespace hvd
