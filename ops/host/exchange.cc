#include "host/exchange.h"

#include "host/bit_fields.h"

namespace hvd {
namespace {

constexpr size_t kWorthAnAnswer = 16 * 1024;  // bytes; for less, the wait for it would double the time

BitFields fields_of(const Flow& flow, const Message& message) {
  return BitFields::for_values_up_to(flow.largest_code * message.summands, flow.item);
}

}  // namespace

void Exchange::begin(const Setup& setup) {
  setup_ = setup;
  step_ = setup.flow->sums ? 0 : setup.schedule->turn;
  end_ = setup.flow->gathers ? setup.schedule->steps.size() : setup.schedule->turn;
  if (elements_of({0, setup.schedule->parts}).count == 0) step_ = end_;
  else begin_step();
}

bool Exchange::advance() {
  const size_t before = step_;
  while (!is_done()) {
    while (!requests_.empty() && mpi::test(&requests_.back())) requests_.pop_back();
    if (!requests_.empty()) break;
    end_step();
    ++step_;
    begin_step();
  }
  return step_ != before;
}

// From the start of the share.
Span Exchange::elements_of(Span parts) const {
  const size_t each = setup_.schedule->parts, first = setup_.share * each;
  const Span part = setup_.flow->part(setup_.piece, {first + parts.begin, parts.count}, setup_.shares * each);
  return {part.begin - setup_.flow->bound(setup_.piece, setup_.share, setup_.shares), part.count};
}

size_t Exchange::wire_bytes(const Message& message) const {
  const Flow& flow = *setup_.flow;
  const size_t count = elements_of(message.parts).count;
  return flow.largest_code ? fields_of(flow, message).packed_bytes(count) : count * flow.item;
}

// Only a peer's answer keeps a rank from running ahead, while MPI piles its messages up in the peer's memory.
bool Exchange::is_one_way(const Step& step, int peer) const {
  const auto answers = [&](const Message& message) { return message.peer == peer && wire_bytes(message) > 0; };
  return (setup_.flow->root || setup_.flow->owners) && std::none_of(step.receives.begin(), step.receives.end(), answers);
}

void Exchange::begin_step() {
  const Flow& flow = *setup_.flow;
  const Schedule& schedule = *setup_.schedule;
  if (step_ == schedule.turn && flow.owners) {
    flow.turn_around(setup_.piece, setup_.data + elements_of(schedule.own).begin * flow.item);
  }
  if (is_done()) return;

  const Step& step = schedule.steps[step_];
  const auto [comm, tag, most] = setup_.link;
  const size_t summed_bytes = elements_of(step.summed).count * flow.item;
  char* received = received_.of_size(step.receives.size() * summed_bytes);
  char* packed = nullptr;
  if (flow.largest_code) {
    size_t bytes = 0;
    for (const Message& message : step.receives) bytes += wire_bytes(message);
    for (const Message& message : step.sends) bytes += wire_bytes(message);
    packed = bit_fields_.of_size(bytes);
  }

  targets_.clear();
  packed_.clear();
  for (const Message& message : step.receives) {
    const size_t bytes = wire_bytes(message);
    targets_.push_back(step.summed.count ? received + targets_.size() * summed_bytes
                                         : setup_.data + elements_of(message.parts).begin * flow.item);
    char* to = targets_.back();
    if (flow.largest_code) packed_.push_back(to = std::exchange(packed, packed + bytes));
    for (size_t at = 0; at < bytes; at += most) {
      requests_.push_back(mpi::receive(to + at, std::min(most, bytes - at), message.peer, tag, comm));
    }
  }
  for (const Message& message : step.sends) {
    const Span elements = elements_of(message.parts);
    const size_t bytes = wire_bytes(message);
    const char* from = setup_.input + elements.begin * flow.item;
    if (flow.largest_code && bytes) {
      fields_of(flow, message).pack(from, elements.count, packed);
      from = std::exchange(packed, packed + bytes);
    }
    const bool awaits_peer = bytes >= kWorthAnAnswer && is_one_way(step, message.peer);
    for (size_t at = 0; at < bytes; at += most) {
      const size_t length = std::min(most, bytes - at);
      requests_.push_back(mpi::send(from + at, length, message.peer, tag, comm, awaits_peer && at + length == bytes));
    }
  }
}

void Exchange::end_step() {
  const Step& step = setup_.schedule->steps[step_];
  for (size_t index = 0; index < packed_.size(); ++index) {
    const Message& message = step.receives[index];
    const size_t count = elements_of(message.parts).count;
    if (count) fields_of(*setup_.flow, message).unpack(packed_[index], count, targets_[index]);
  }
  if (step.summed.count) sum(step);
  setup_.input = setup_.data;
}

void Exchange::sum(const Step& step) {
  const Flow& flow = *setup_.flow;
  const auto [begin, count] = elements_of(step.summed);
  size_t each = step.summands;
  for (const Message& message : step.receives) each = std::max(each, message.summands);
  // Where blocks of unequal sizes meet, their sums may have been divided by different numbers.
  const auto aligned = [&](const char* values, char* room, size_t summands) -> const void* {
    const double factor = flow.headroom(summands) / flow.headroom(each);
    if (factor != 1) convert(room, flow.wire, values, flow.wire, count, factor);
    return factor != 1 ? room : values;
  };
  char* result = setup_.data + begin * flow.item;
  sources_.clear();
  for (size_t index = 0; index < targets_.size(); ++index) {
    sources_.push_back(aligned(targets_[index], targets_[index], step.receives[index].summands));
  }
  sources_.insert(sources_.begin() + step.place, aligned(setup_.input + begin * flow.item, result, step.summands));
  flow.reduce(result, sources_, count, each, step.total);
}

}  // namespace hvd
