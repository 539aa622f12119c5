// The asynchronous MXNet engine op: it makes a use ready when the engine grants the arrays, and
// holds them until the use completes. MXNet is reached only through addresses that Python supplies.
#pragma once

#include <functional>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "queue/queue.h"
#include "update/update.h"

namespace hvd {

using ArrayHandle = void*;
using Handles = std::pmr::vector<ArrayHandle>;

// `lookup` gives a function's address by the names in engine_op.cc, or null.
void bind_mxnet(int version, const std::function<void*(const char*)>& lookup);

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
// Reading the array will raise this.
void fail_array(ArrayHandle array, const std::string& message);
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

struct EngineCallback {
  void (*function)(void* engine, void* parameter, const std::runtime_error* error);
  void* engine;
  void* parameter;
};

class EngineUse : public Use {
 public:
  // Without a queue, nothing is exchanged. An output may be null.
  // Throws before anything is submitted if an input cannot be exchanged.
  EngineUse(std::shared_ptr<Queue> queue, std::string_view operation, int priority,
            const Handles& inputs, const Handles& outputs);
  // In place, for arrays that are pushed at every step.
  EngineUse(std::shared_ptr<Queue> queue, std::string_view operation, int priority, std::shared_ptr<HeldArrays> arrays);
  ~EngineUse() override;

  // `arrays` has five for each row: the weight, its float32 master and three states, where some may be null.
  // Throws unless they fit the rows and the formulas.
  void attach(std::shared_ptr<Update> planned, std::shared_ptr<HeldArrays> arrays);

  // One for each row, or null. Throws unless they fit.
  void attach_residuals(const Handles& arrays);

  // An op that keeps writers off the arrays until the numbers are given. It counts among their updates.
  static void hold(const Handles& arrays, std::shared_ptr<Numbers> numbers);

  // After Queue::submit. Under NaiveEngine it returns only when the use has completed.
  // If it throws, the use has left the queue.
  static void push(const std::shared_ptr<EngineUse>& use);

 private:
  using Callback = EngineCallback;
  struct Arrays {
    ArrayHandle input, output;
    bool input_is_written;
  };

  static void run_v1(void* context, void* on_complete, void* self);
  static void run_v2(void* context, void* on_start, void* on_complete, void* self);
  static void engine_is_done(void* self);
  void describe(const Description& inputs, std::string_view operation);
  void find_addresses();
  void on_granted(std::string fault);
  void release(const std::string& error) override;

  std::shared_ptr<Queue> queue_;
  int priority_;
  std::pmr::vector<Arrays> arrays_{&arena_};  // handles of our own: the engine does not keep arrays alive
  std::shared_ptr<HeldArrays> in_place_, updated_, residuals_, only_held_;  // the first replaces `arrays_`
  std::vector<ArrayHandle> blocked_originals_;
  Callback on_complete_{};
  bool dropped_in_push_ = false;
  std::shared_ptr<EngineUse> held_for_engine_;
};

}  // namespace hvd
