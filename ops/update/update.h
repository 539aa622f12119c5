// The optimizer's part of a use. It is this rank's own business: the ranks agree only on the sums, so
// one may update as they arrive while another reads them first and updates later.
#pragma once

#include <functional>
#include <mutex>

#include "queue/use.h"
#include "update/update_loops.h"

namespace hvd {

// A step's numbers. The script hands its updates over at once, and these follow when the ranks have agreed.
class Numbers {
 public:
  // The first seven `Coefficients`, then a column of values by tensor for each of the other four.
  void give(std::vector<double> values, std::string error = "");
  // At once if they have been given, and otherwise on the thread that gives them.
  void when_given(std::function<void()> action);
  // Once that many updates have their arrays and wait, or never will. The action is told whether all do.
  void when_awaited(size_t updates, std::function<void(bool)> action);
  void count_update(bool waits);
  bool are_given() const { return given_; }
  bool usable() const { return given_.load() && error_.empty(); }
  const std::string& error() const { return error_; }
  size_t tensors() const;
  Coefficients of(size_t tensor, Formula formula) const;

 private:
  std::mutex mutex_;
  std::atomic<bool> given_{false};
  std::vector<double> values_;
  std::string error_;
  std::vector<std::function<void()>> waiting_;
  size_t counted_ = 0, expected_ = 0;
  bool all_wait_ = true;
  std::function<void(bool)> when_awaited_;
};

// The elements of a tensor whose states a member holds. `shard_of` in control/formulas.py is the same.
inline Span shard_of(size_t count, size_t member, size_t members) {
  const size_t begin = count * member / members;
  return {begin, count * (member + 1) / members - begin};
}

class Update {
 public:
  struct Target {
    Operands operands;
    size_t tensor;  // among the numbers
  };

  ~Update();
  // For an update that has its arrays.
  void await_numbers(std::function<void()> action);

  std::shared_ptr<Numbers> numbers;
  std::vector<Target> targets;  // one for each of the use's rows
  size_t member = 0, members = 1;  // with several, the states are shards and the exchange runs the update
  bool applied = false;            // whether the back end has seen to it, or is doing so

  // These elements of a row now hold their sums, and are still in the cache.
  static void on_summed(const std::shared_ptr<Use>& use, size_t row, Span span);
  // All sums are there. It applies what is left, and then ends the use, perhaps on another thread.
  static void finish(const std::shared_ptr<Use>& use);
  // `span` counts from the start of this member's shard.
  void apply_to_shard(const Row& row, size_t index, Span span) const;

 private:
  static void start(const std::shared_ptr<Use>& use, size_t row, Span span);
  static void end_one(const std::shared_ptr<Use>& use);

  bool has_looked_ = false, has_waited_ = false;
  std::atomic<size_t> open_{1};  // tasks, and one until `finish`
};

// An empty error is success.
inline void complete(const std::shared_ptr<Use>& use, const std::string& error) {
  if (use->update && error.empty()) Update::finish(use);
  else use->end(error);
}

}  // namespace hvd
