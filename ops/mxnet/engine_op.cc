#include "mxnet/engine_op.h"

#include <cstdlib>
#include <cstring>

namespace hvd {
namespace {

// With kAsync the op runs on the pushing thread if its arrays are ready. Otherwise it runs on its
// context's worker, and a pinned-CPU id that nobody uses has one that never queues behind compute.
constexpr Context kOwnWorker{3, 63};
constexpr int kNormalProperty = 0, kAsyncProperty = 4;
constexpr size_t kUpdatedPerRow = 5;

constexpr char kEarlierFailure[] = "an earlier operation on its array failed";
thread_local EngineUse* t_pushing;

// MXNet 2's engines that end in "Async" finish a GPU op before its kernels do. Only their workers wait
// for the kernels, so there the op must never run on the pushing thread.
const int& op_property() {
  static const char* const engine = std::getenv("MXNET_ENGINE_TYPE");
  static const int property = engine && std::strstr(engine, "Async") ? kNormalProperty : kAsyncProperty;
  return property;
}

// An empty shard is given one element, as MXNet has no empty arrays in its classic mode.
bool holds(ArrayHandle array, size_t count, DType type, int64_t device) {
  const int64_t own = size_if(array, type, device);
  return own >= 0 && (size_t(own) == count || count == 0);
}

// 2bit's is like its input. PowerSGD's is larger, and float32 unless the input is float64.
bool is_residual_for(ArrayHandle array, const Row& row) {
  const size_t count = size_t(row.bytes) / item_size(row.type);
  const DType wide = row.type == DType::kFloat64 ? row.type : DType::kFloat32;
  return holds(array, count, row.type, row.device) || size_if(array, wide, row.device) > int64_t(count);
}

const Handles& handles_in(const std::shared_ptr<HeldArrays>& held) {
  static const Handles none;
  return held ? held->handles : none;
}

}  // namespace

void fail_array(ArrayHandle array, const std::string& message) {
  static constexpr auto fail_v1 = [](void*, EngineCallback* done, std::runtime_error* error) {
    done->function(done->engine, done->parameter, error);
  };
  const auto fail_v2 = [](void*, EngineCallback*, EngineCallback* done, std::runtime_error* error) {
    fail_v1(nullptr, done, error);
  };
  const auto drop = [](void* error) { delete static_cast<std::runtime_error*>(error); };
  void* run = g_mx.version >= 20000 ? reinterpret_cast<void*>(+fail_v2) : reinterpret_cast<void*>(+fail_v1);
  check(g_mx.push(run, new std::runtime_error(message), drop, &kOwnWorker, nullptr, 0, &array, 1, &kAsyncProperty, 0,
                  "kvstore_hvd", false));
}

void EngineUse::describe(const Description& inputs, std::string_view operation) {
  const int64_t head[] = {int64_t(inputs.words.size()) + 2, priority_, int64_t(inputs.rows.size())};
  const size_t bytes = inputs.words.size() * sizeof(int64_t);
  signature.reserve(sizeof(head) + bytes + operation.size());
  signature.append(reinterpret_cast<const char*>(head), sizeof(head));
  signature.append(reinterpret_cast<const char*>(inputs.words.data()), bytes).append(operation);
  rows.assign(inputs.rows.begin(), inputs.rows.end());
}

EngineUse::EngineUse(std::shared_ptr<Queue> queue, std::string_view operation, int priority,
                     std::shared_ptr<HeldArrays> arrays)
    : queue_(std::move(queue)), priority_(priority), in_place_(std::move(arrays)) {
  const Handles& handles = in_place_->handles;
  if (std::count(handles.begin(), handles.end(), nullptr)) throw std::invalid_argument("an input is None");
  if (!in_place_->description) in_place_->description.emplace(handles);
  describe(*in_place_->description, operation);
}

EngineUse::EngineUse(std::shared_ptr<Queue> queue, std::string_view operation, int priority,
                     const Handles& inputs, const Handles& outputs)
    : queue_(std::move(queue)), priority_(priority) {
  Arena<256> arena;
  describe(Description(inputs, &arena), operation);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (outputs[i] && !chunk_of(outputs[i])) throw std::invalid_argument("An output has no shape yet. Give it one first.");
  }
  arrays_.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    ArrayHandle input = own_handle(inputs[i]);
    arrays_.push_back({input, outputs[i] == inputs[i] ? input : outputs[i] ? own_handle(outputs[i]) : nullptr, false});
  }
}

void EngineUse::attach(std::shared_ptr<Update> planned, std::shared_ptr<HeldArrays> held) {
  const Handles& arrays = held->handles;
  if (planned->targets.size() != rows.size() || arrays.size() != kUpdatedPerRow * rows.size()) {
    throw std::invalid_argument("an update needs a target and five arrays for each gradient");
  }
  std::string purpose(signature);
  for (size_t i = 0; i < rows.size(); ++i) {
    planned->targets[i].operands.type = rows[i].type;
    purpose += char(planned->targets[i].operands.formula);
  }
  for (size_t i = 0, end = held->checked_for == purpose ? 0 : arrays.size(); i < end; ++i) {
    const Row& row = rows[i / kUpdatedPerRow];
    const Operands& operands = planned->targets[i / kUpdatedPerRow].operands;
    const size_t place = i % kUpdatedPerRow, whole = size_t(row.bytes) / item_size(row.type);
    const bool is_half = row.type == DType::kFloat16;
    const bool needed = place == 0 || (place == 1 ? is_half : place - 2 < state_count(operands.formula));
    const size_t count = place == 0 ? whole : shard_of(whole, planned->member, planned->members).count;
    if (needed != bool(arrays[i]) || !(is_half || row.type == DType::kFloat32 || row.type == DType::kFloat64) ||
        (needed && !holds(arrays[i], count, place > 0 && is_half ? DType::kFloat32 : row.type, row.device))) {
      throw std::invalid_argument("a weight or state does not fit its gradient");
    }
  }
  held->checked_for = std::move(purpose);
  updated_ = std::move(held);
  update = std::move(planned);
}

void EngineUse::attach_residuals(const Handles& arrays) {
  if (arrays.size() != rows.size()) throw std::invalid_argument("give one residual, or None, for each input");
  for (size_t i = 0; i < arrays.size(); ++i) {
    if (arrays[i] && !is_residual_for(arrays[i], rows[i])) throw std::invalid_argument("a residual does not fit its input");
  }
  residuals_ = std::make_shared<HeldArrays>(arrays);
}

void EngineUse::hold(const Handles& arrays, std::shared_ptr<Numbers> numbers) {
  const auto use = std::make_shared<EngineUse>(nullptr, "", 0, Handles(), Handles());
  use->only_held_ = std::make_shared<HeldArrays>(arrays);
  use->update = std::make_shared<Update>();
  use->update->numbers = std::move(numbers);
  push(use);
}

void EngineUse::push(const std::shared_ptr<EngineUse>& use) {
  Arena<64> arena;
  Handles reads(&arena), writes(&arena);
  for (const Arrays& pair : use->arrays_) {
    if (pair.output) writes.push_back(pair.output);
  }
  keep_distinct(writes);
  for (const auto* held : {&use->in_place_, &use->updated_, &use->residuals_}) {
    if (*held) add_distinct(writes, (*held)->distinct);
  }
  for (Arrays& pair : use->arrays_) {
    pair.input_is_written =
        pair.input == pair.output || std::binary_search(writes.begin(), writes.end(), pair.input, by_chunk);
    if (!pair.input_is_written) reads.push_back(pair.input);
  }
  for (ArrayHandle array : handles_in(use->only_held_)) reads.push_back(array);
  keep_distinct(reads);
  use->held_for_engine_ = use;
  t_pushing = use.get();
  void* run = g_mx.version >= 20000 ? reinterpret_cast<void*>(run_v2) : reinterpret_cast<void*>(run_v1);
  const int status = g_mx.push(run, use.get(), engine_is_done, &kOwnWorker, reads.data(), int(reads.size()),
                               writes.data(), int(writes.size()), &op_property(), use->priority_, "kvstore_hvd", false);
  t_pushing = nullptr;
  if (status != 0 && !use->on_complete_.function) {
    use->held_for_engine_.reset();
    if (use->queue_) use->queue_->retract(*use);
  } else if (use->dropped_in_push_) {
    use->queue_->mark_ready(*use, kEarlierFailure);
  }
  check(status);
}

void EngineUse::run_v1(void*, void* on_complete, void* self) {
  auto& use = *static_cast<EngineUse*>(self);
  std::memcpy(&use.on_complete_, on_complete, sizeof(Callback));
  std::string fault;
  try {
    use.find_addresses();
  } catch (const std::exception& error) {
    fault = std::string("its memory cannot be reached (") + error.what() + ")";
  }
  use.on_granted(std::move(fault));
}

void EngineUse::on_granted(std::string fault) {
  // The use may complete and be freed before mark_ready returns, and the queue with it.
  if (!update) return std::shared_ptr<Queue>(queue_)->mark_ready(*this, std::move(fault));
  const std::shared_ptr<EngineUse> self = held_for_engine_;
  if (!queue_) return complete(self, fault);
  if (update->members == 1 || !fault.empty()) return queue_->mark_ready(*this, std::move(fault));
  // The ranks cannot put off an update in the middle of their exchange.
  update->await_numbers([self] { self->queue_->mark_ready(*self, self->update->numbers->error()); });
}

void EngineUse::run_v2(void* context, void* on_start, void* on_complete, void* self) {
  const auto& start = *static_cast<Callback*>(on_start);
  start.function(start.engine, start.parameter, nullptr);
  run_v1(context, on_complete, self);
}

void EngineUse::find_addresses() {
  for (size_t i = 0; i < rows.size(); ++i) {
    if (in_place_) {
      rows[i].input = rows[i].output = in_place_->address(i, rows[i].device);
      continue;
    }
    auto& [input, output, input_is_written] = arrays_[i];
    if (input_is_written) {
      unblock(input);
    } else if (is_blocked(input)) {  // other ops may be reading it now, so it must stay as it is
      blocked_originals_.push_back(input);
      input = unblocked_copy(input);
    }
    if (output) unblock(output);
    rows[i].input = address_of(input);
    rows[i].output = output == input ? rows[i].input : output ? address_of(output) : nullptr;
  }
  for (ArrayHandle array : handles_in(residuals_)) residuals.push_back(array ? address_of(array) : nullptr);
  for (size_t i = 0; i < handles_in(updated_).size(); ++i) {
    const Row& row = rows[i / kUpdatedPerRow];
    Operands& operands = update->targets[i / kUpdatedPerRow].operands;
    char** const places[] = {&operands.weight, &operands.master, operands.states, operands.states + 1, operands.states + 2};
    *places[i % kUpdatedPerRow] = updated_->address(i, row.device);
    operands.gradient = row.input;
  }
}

void EngineUse::release(const std::string& error) {
  if (!on_complete_.function) return;
  if (error.empty()) return on_complete_.function(on_complete_.engine, on_complete_.parameter, nullptr);
  const std::runtime_error failure(error);
  on_complete_.function(on_complete_.engine, on_complete_.parameter, &failure);
}

void EngineUse::engine_is_done(void* self) {
  const std::shared_ptr<EngineUse> use = std::move(static_cast<EngineUse*>(self)->held_for_engine_);
  // The engine skips an op whose arrays carry an error. The other ranks must hear of it.
  if (use->on_complete_.function || !use->queue_) return;
  // It also drops one that it refuses, which only the end of the push tells apart.
  if (use.get() == t_pushing) use->dropped_in_push_ = true;
  else use->queue_->mark_ready(*use, kEarlierFailure);
}

EngineUse::~EngineUse() {
  for (const Arrays& pair : arrays_) {
    g_mx.free(pair.input);
    if (pair.output && pair.output != pair.input) g_mx.free(pair.output);
  }
  for (ArrayHandle original : blocked_originals_) g_mx.free(original);
}

}  // namespace hvd
