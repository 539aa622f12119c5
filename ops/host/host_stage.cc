#include "host/host_stage.h"

#include <cstring>

namespace hvd {

void HostStage::begin(const Setup& setup) {
  setup_ = setup;
  // To be summed, a slot has a stretch of every share. To be gathered, it has one of its writer's.
  const size_t bytes = setup.window->slot_bytes / (setup.sums ? setup.shares : 1);
  each_ = bytes / Flow::kAlignment * Flow::kAlignment / setup.flow->item;
  shares_.clear();
  stretches_ = written_ = read_ = 0;
  for (size_t owner = 0; owner < setup.shares; ++owner) {
    shares_.push_back(setup.flow->part(setup.piece, {owner, 1}, setup.shares));
    stretches_ = std::max(stretches_, (shares_.back().count + each_ - 1) / each_);
  }
}

bool HostStage::advance() {
  const size_t before = written_ + read_;
  for (; written_ < std::min(stretches_, read_ + 2); ++written_) {
    turns_[written_ % 2] = setup_.window->next_turn();
    write(written_);
    tickets_[written_ % 2] = setup_.window->arrive();
  }
  if (!is_done() && setup_.window->have_arrived(tickets_[read_ % 2])) read(read_++);
  return written_ + read_ != before;
}

Span HostStage::stretch(size_t owner, size_t index) const {
  return owner < shares_.size() ? shares_[owner].clipped(shares_[owner].begin + index * each_, each_) : Span{0, 0};
}

void HostStage::write(size_t index) {
  const Flow& flow = *setup_.flow;
  const Window& window = *setup_.window;
  char* slot = window.slot(window.position, turns_[index % 2]);
  if (setup_.sums) {
    for (size_t owner = 0; owner < shares_.size(); ++owner) {
      flow.pack(setup_.piece, stretch(owner, index), slot + owner * each_ * flow.item);
    }
  } else if (const size_t count = stretch(window.position, index).count) {
    std::memcpy(slot, setup_.own + index * each_ * flow.item, count * flow.item);
  }
}

void HostStage::read(size_t index) {
  const Flow& flow = *setup_.flow;
  const Window& window = *setup_.window;
  if (!setup_.sums) {
    for (size_t owner = 0; owner < shares_.size(); ++owner) {
      flow.unpack(setup_.piece, stretch(owner, index), window.slot(int(owner), turns_[index % 2]));
    }
  } else if (const size_t count = stretch(window.position, index).count) {
    sources_.clear();
    for (int rank = 0; rank < window.size; ++rank) {
      sources_.push_back(window.slot(rank, turns_[index % 2]) + window.position * each_ * flow.item);
    }
    flow.reduce(setup_.own + index * each_ * flow.item, sources_, count, 1, setup_.summands);
  }
}

}  // namespace hvd
