// A batch on its way through host memory. A long one goes in slices, so that others can pass it.
#pragma once

#include "host/broadcast.h"
#include "host/route.h"
#include "host/shares.h"
#include "host/two_bit.h"
#include "powersgd/powersgd.h"

namespace hvd {

// What stays the same each time a batch recurs. It is the same on all ranks, but for `members.own`.
struct Plan {
  // As in backends/host_plan.py.
  enum class Kind { kAllreduce, kReducescatter, kAllgather, kSumAndUpdate, kUpdate, kBroadcast, kPowerSgd };

  std::shared_ptr<Route> route;
  Kind kind;
  std::vector<Recipe> recipes;
  size_t slice_bytes;  // a longer batch is sliced; 0: none is
  Members members;
  ShareSizes sizes;
  Root root{};
};

class Job {
 public:
  Job(std::shared_ptr<const Plan> plan, std::shared_ptr<Transfer> transfer)
      : plan_(std::move(plan)), transfer_(std::move(transfer)) {}

  int64_t priority() const { return transfer_->priority; }
  bool is_sliced() const { return plan_->slice_bytes > 0 && size_t(transfer_->batch_bytes) > plan_->slice_bytes; }

  // Starts the next slice, which may also end it. Returns whether that was the last.
  // On a slow link a round costs little and a slice takes long, so that is cut short.
  bool advance(bool link_is_slow = false) {
    if (plan_->kind == Plan::Kind::kPowerSgd) {
      for (const Recipe& recipe : plan_->recipes) powersgd::allreduce(*plan_->route, *transfer_, recipe, plan_->sizes);
      transfer_->finish("");
      return true;
    }
    for (; type_ < plan_->recipes.size(); ++type_, done_ = 0, flow_.reset()) {
      if (!flow_) flow_ = make_flow(plan_->recipes[type_]);
      const size_t most = is_sliced() ? plan_->slice_bytes / (link_is_slow ? 4 : 1) / flow_->item : flow_->count;
      const Span slice = Span{0, flow_->count}.clipped(done_, most);
      const bool has_more = (done_ += slice.count) < flow_->count;
      const bool finishes = !has_more && type_ + 1 == plan_->recipes.size();
      plan_->route->start(*flow_, slice, transfer_->phases, [plan = plan_, flow = flow_, transfer = transfer_, finishes] {
        if (finishes) transfer->finish("");
      });
      if (has_more) return false;
    }
    return true;
  }

 private:
  std::unique_ptr<Flow> make_flow(const Recipe& recipe) const {
    if (recipe.threshold) return two_bit_flow(*transfer_, recipe, plan_->members.order.size());
    switch (plan_->kind) {
      case Plan::Kind::kAllreduce: return std::make_unique<Stream>(transfer_->rows, recipe, transfer_.get());
      case Plan::Kind::kReducescatter: return Shares::reducescatter(*transfer_, recipe, plan_->members, plan_->sizes);
      case Plan::Kind::kAllgather: return Shares::allgather(*transfer_, plan_->members, plan_->sizes);
      case Plan::Kind::kBroadcast: return broadcast_flow(*transfer_, plan_->root);
      default: return Shares::update(*transfer_, recipe, plan_->members, plan_->kind == Plan::Kind::kSumAndUpdate);
    }
  }

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<Transfer> transfer_;
  std::shared_ptr<Flow> flow_;
  size_t type_ = 0, done_ = 0;
};

}  // namespace hvd
