// A batch on its way through host memory. A long one goes in slices, so that others can pass it.
#pragma once

#include "host/route.h"
#include "host/shares.h"
#include "host/two_bit.h"

namespace hvd {

// What stays the same each time a batch recurs. It is the same on all ranks, but for `members.own`.
struct Plan {
  // As in backends/host_plan.py.
  enum class Kind { kAllreduce, kReducescatter, kAllgather, kSumAndUpdate, kUpdate };

  std::shared_ptr<Route> route;
  Kind kind;
  std::vector<Recipe> recipes;
  size_t slice_bytes;  // a longer batch is sliced; 0: none is
  Members members;
  ShareSizes sizes;
};

class Job {
 public:
  Job(std::shared_ptr<const Plan> plan, std::shared_ptr<Transfer> transfer)
      : plan_(std::move(plan)), transfer_(std::move(transfer)) {}

  int64_t priority() const { return transfer_->priority; }
  bool is_sliced() const { return plan_->slice_bytes > 0 && size_t(transfer_->batch_bytes) > plan_->slice_bytes; }

  // Runs the next slice. Returns whether the transfer is finished.
  bool advance() {
    for (; type_ < plan_->recipes.size(); ++type_, done_ = 0, flow_.reset()) {
      if (!flow_) flow_ = make_flow(plan_->recipes[type_]);
      const Span slice = Span{0, flow_->count}.clipped(done_, is_sliced() ? flow_->piece_size(plan_->slice_bytes) : flow_->count);
      plan_->route->run(*flow_, slice, transfer_->phases);
      if ((done_ += slice.count) < flow_->count) return false;
    }
    transfer_->finish("");
    return true;
  }

 private:
  std::unique_ptr<Flow> make_flow(const Recipe& recipe) const {
    if (recipe.threshold) return two_bit_flow(*transfer_, recipe);
    switch (plan_->kind) {
      case Plan::Kind::kAllreduce: return std::make_unique<Stream>(transfer_->rows, recipe, transfer_.get());
      case Plan::Kind::kReducescatter: return Shares::reducescatter(*transfer_, recipe, plan_->members, plan_->sizes);
      case Plan::Kind::kAllgather: return Shares::allgather(*transfer_, plan_->members, plan_->sizes);
      default: return Shares::update(*transfer_, recipe, plan_->members, plan_->kind == Plan::Kind::kSumAndUpdate);
    }
  }

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Transfer> transfer_;
  std::unique_ptr<Flow> flow_;
  size_t type_ = 0, done_ = 0;
};

}  // namespace hvd
