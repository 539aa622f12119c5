// The asynchronous MXNet engine op: it makes a use ready when the engine grants the arrays, and
// holds them until the use completes.
#pragma once

#include <stdexcept>
#include <string_view>

#include "mxnet/arrays.h"
#include "queue/queue.h"
#include "update/update.h"

namespace hvd {

// Reading the array will raise this.
void fail_array(ArrayHandle array, const std::string& message);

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
