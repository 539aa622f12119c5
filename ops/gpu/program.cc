#include "gpu/program.h"

#include "host/cycle.h"
#include "update/gpu_update.h"

namespace hvd::gpu {
namespace {

bool is_aligned(const char* address, int64_t alignment) {
  return address && alignment && int64_t(address) % alignment == 0;
}

// One flight's launches.
class Run {
 public:
  Run(std::shared_ptr<const Program> program, size_t ring)
      : program_(std::move(program)), layout_(program_->layout), ring_(ring) {
    for (const auto& lane : program_->rings->all.at(ring).lanes) slots_.push_back({*lane});
  }

  void prepare(Flight& flight) {
    const Transfer& transfer = *flight.transfer;
    rows_ = transfer.rows;
    if (layout_.is_sharded) {
      const Update& update = *transfer.uses.at(0)->update;
      for (size_t row = 0; row < rows_.size(); ++row) rows_[row].output = update.targets[row].operands.weight;
    }
    updates_ = (layout_.is_sharded || layout_.may_update) && can_update(transfer);
    if (!program_->encodes.empty()) residuals_ = transfer.residuals();
    for (size_t slot = 0; slot < slots_.size(); ++slot) prepare_slot(slot, flight);
  }

  void launch(Flight& flight) {
    for (Slot& slot : slots_) pack(slot, flight);
    {
      const CurrentContext current = slots_[0].lane.device->use();
      if (layout_.is_alone) copy_across(slots_[0]);
      take_steps(program_->stages, flight);
      mark(flight);
    }
    for (Slot& slot : slots_) unpack(slot, flight);
    for (const auto& use : flight.transfer->uses) {
      if (use->ready_event) use->mark_launched(flight.ends.back());
    }
  }

 private:
  struct Slot {
    Lane& lane;
    // The addresses that the plan's offsets count from.
    char *send = nullptr, *receive = nullptr, *scratch = nullptr;
    const std::vector<Copies>* copies = nullptr;
  };
  // Which of a lone tensor's arrays stand for the buffer.
  struct Placement {
    char *send = nullptr, *receive = nullptr;
    bool sends_input = false;
  };

  const Row& row_of(int64_t tensor, size_t slot) const { return rows_.at(size_t(tensor) * slots_.size() + slot); }
  bool is_first(const Slot& slot) const { return &slot == &slots_[0]; }

  void prepare_slot(size_t index, Flight& flight) {
    Slot& slot = slots_[index];
    const CurrentContext current = slot.lane.device->use();
    const Placement placement = layout_.is_lone ? place(row_of(0, index)) : Placement();
    std::string key(reinterpret_cast<const char*>(&program_->serial), sizeof(program_->serial));
    for (const Row& row : rows_) key.append(reinterpret_cast<const char*>(&row), offsetof(Row, bytes));
    slot.copies = &slot.lane.prepare(key, [&] { return copies_for(index, placement); }, flight.staging);
    const bool is_untouched = layout_.is_alone && slot.copies->empty() && program_->encodes.empty();
    const bool needs_buffer = !(placement.send && placement.receive) && !is_untouched;
    char* buffer = needs_buffer ? slot.lane.reserve(Lane::kBuffer, size_t(layout_.buffer_bytes)) : nullptr;
    slot.send = placement.send ? placement.send : buffer;
    slot.receive = placement.receive ? placement.receive : buffer;
    const size_t for_update = updates_ ? update_scratch_bytes(*flight.transfer) : 0;
    slot.scratch = slot.lane.reserve(Lane::kScratch, std::max(size_t(layout_.scratch_bytes), for_update));
  }

  Placement place(const Row& row) const {
    char* receive = is_aligned(row.output, layout_.receive_alignment) ? row.output - layout_.unpacked_start : nullptr;
    if (program_->packs.empty()) return {receive, receive};
    if (is_aligned(row.input, layout_.send_alignment)) {
      char* send = row.input - layout_.packed_start;
      return {send, program_->unpacks.empty() ? send : receive, true};
    }
    const bool fits = layout_.unpacked_start <= layout_.packed_start && layout_.packed_end <= layout_.unpacked_end;
    return {fits ? receive : nullptr, receive};
  }

  bool changes_nothing() const {
    const auto are_copies = [](const std::vector<Move>& moves) {
      return std::all_of(moves.begin(), moves.end(), [](const Move& move) { return move.cast.is_copy; });
    };
    return layout_.is_alone && are_copies(program_->packs) && are_copies(program_->unpacks) &&
           std::all_of(rows_.begin(), rows_.end(), [](const Row& row) { return row.input == row.output; });
  }

  std::vector<Copies> copies_for(size_t slot, const Placement& placement) const {
    std::vector<Copies> all;
    const auto add = [&](const Move& move, bool packs) {
      Copies copies{move.kernels.at(slot), move.cast, {}, packs};
      for (const auto& [tensor, within, offset, count] : move.pieces) {
        const Row& row = row_of(tensor, slot);
        if (packs) copies.pieces.push_back({row.input ? int64_t(row.input) + within : Tile::kNoSource, offset, count});
        else if (row.output) copies.pieces.push_back({offset, int64_t(row.output) + within, count});
      }
      if (!copies.pieces.empty()) all.push_back(std::move(copies));
    };
    if (changes_nothing()) return all;
    for (const Move& move : program_->packs) {
      if (!placement.sends_input) add(move, true);
    }
    for (const Move& move : program_->unpacks) {
      if (!(move.cast.is_copy && placement.receive)) add(move, false);
    }
    return all;
  }

  void pack(Slot& slot, Flight& flight) {
    const CurrentContext current = slot.lane.device->use();
    const Driver& driver = slot.lane.device->driver;
    bool is_foreign = false;
    for (const auto& use : flight.transfer->uses) {
      if (use->ready_event) driver.check(driver.wait_event(slot.lane.stream, reinterpret_cast<void*>(use->ready_event), 0));
      is_foreign |= use->ready_event != 0;
    }
    if (is_foreign) program_->launcher->await_flights_with_its_inputs(flight, slot.lane);
    if (is_first(slot)) mark(flight);
    for (const Copies& copies : *slot.copies) {
      if (copies.packs) slot.lane.launch(copies, slot.send);
    }
    if (is_first(slot)) take_steps(program_->encodes, flight), mark(flight);
    if (!layout_.is_alone) program_->launcher->await_turn(slot.lane);
  }

  void unpack(Slot& slot, Flight& flight) {
    const CurrentContext current = slot.lane.device->use();
    const auto record = [&](Event::Kind kind) {
      return flight.ends.emplace_back(std::make_shared<Event>(slot.lane.device, slot.lane.stream, kind));
    };
    const bool updates = layout_.may_update && updates_;
    const bool unpacks = !slot.copies->empty() && !slot.copies->back().packs;
    // Waking takes about as long as an unpack. So the watcher may sleep through the exchange, which can
    // wait for other ranks, and spins through the unpack, which cannot.
    const std::shared_ptr<Event> exchanged = record(Event::kSleeping);
    if (!layout_.is_alone) program_->launcher->end_turn(slot.lane, exchanged);
    if (updates && unpacks && program_->sums) {
      take(*program_->sums, flight);
    } else {
      for (const Copies& copies : *slot.copies) {
        if (!copies.packs) slot.lane.launch(copies, slot.receive);
      }
      if (is_first(slot)) take_steps(program_->decodes, flight);
      if (updates) take(UpdatePlaces(), flight);
    }
    if (is_first(slot)) mark(flight);
    if (updates || unpacks || !program_->decodes.empty() || !flight.marks.empty()) record(Event::kSpinning);
  }

  // Does what NCCL would do with one rank.
  void copy_across(const Slot& slot) const {
    if (!slot.receive || !layout_.packed_end) return;
    char *source = slot.send + layout_.packed_start, *target = slot.receive + layout_.unpacked_start;
    const Driver& driver = slot.lane.device->driver;
    const auto bytes = size_t(layout_.packed_end - layout_.packed_start);
    if (source != target) driver.check(driver.copy(target, source, bytes, slot.lane.stream));
  }

  void mark(Flight& flight) const {
    if (flight.transfer->is_timed) flight.marks.emplace_back(slots_[0].lane.device, slots_[0].lane.stream, Event::kTimed);
  }

  // The first device must be current. Only calls and host stages concern the others.
  void take_steps(const std::vector<Step>& steps, Flight& flight) {
    for (const Step& step : steps) std::visit([&](const auto& each) { take(each, flight); }, step);
  }

  void take(const std::vector<Call>& calls, Flight&) const {
    std::vector<void*> comms;
    for (const Call& call : calls) comms.push_back(slots_.at(size_t(call.slot)).lane.comms.at(size_t(call.link)));
    program_->launcher->call_as_group(program_->rings->process_set, comms, [&](const Nccl& nccl) {
      int status = 0;
      for (size_t i = 0; i < calls.size() && (!status || status == Nccl::kInProgress); ++i) {
        const Call& call = calls[i];
        const Slot& slot = slots_[size_t(call.slot)];
        // NCCL ignores the side that a rank has no part in, so it gets the other side's address.
        char* source = call.send == Call::kNone ? slot.receive + call.receive : slot.send + call.send;
        char* target = call.receive == Call::kNone ? source : slot.receive + call.receive;
        if (const int own = nccl.make(call, source, target, comms[i], slot.lane.stream)) status = own;
      }
      return status;
    });
  }

  void take(const Table& table, Flight& flight) const {
    const std::vector<int64_t> words = patched(table.words, table.patches);
    slots_[0].lane.upload(slots_[0].scratch + table.offset, words.data(), words.size() * sizeof(int64_t), flight.staging);
  }

  void take(const Kernel& kernel, Flight&) const {
    std::vector<int64_t> words = patched(kernel.arguments, kernel.patches);
    std::vector<void*> arguments;
    for (int64_t& word : words) arguments.push_back(&word);
    slots_[0].lane.launch(kernel.function, kernel.blocks, kernel.threads, arguments.data());
  }

  void take(const HostStage& stage, Flight&) const {
    std::vector<char*> buffers;
    for (const Slot& slot : slots_) buffers.push_back(slot.send);
    if (!stage.function(ring_, buffers.data(), stage.calls.data(), stage.calls.size())) {
      throw std::runtime_error("its sum between hosts has failed");
    }
  }

  void take(const UpdatePlaces& places, Flight& flight) const {
    const Slot& slot = slots_[0];
    launch_updates(*flight.transfer, {slot.receive, places.offsets, places.hold_sums, places.are_half},
                   slot.lane.stream, slot.scratch);
  }

  std::vector<int64_t> patched(std::vector<int64_t> words, const std::vector<Patch>& patches) const {
    for (const Patch& patch : patches) words.at(size_t(patch.word)) += int64_t(address_of(patch));
    return words;
  }

  char* address_of(const Patch& patch) const {
    switch (patch.base) {
      case Base::kBuffer: return slots_[0].send;
      case Base::kScratch: return slots_[0].scratch;
      case Base::kInput: return rows_.at(size_t(patch.row)).input;
      case Base::kOutput: return rows_.at(size_t(patch.row)).output;
      default: return residuals_.at(size_t(patch.row));
    }
  }

  const std::shared_ptr<const Program> program_;
  const Layout& layout_;
  const size_t ring_;
  std::vector<Slot> slots_;
  std::vector<Row> rows_;
  std::vector<char*> residuals_;
  bool updates_ = false;
};

}  // namespace

void Program::start(Cycle& cycle, std::shared_ptr<Transfer> transfer) {
  cycle.flush();  // a launch may wait for ranks that wait for those jobs
  const size_t ring = transfer->ring = rings->turns++ % ring_count;
  const auto run = std::make_shared<Run>(shared_from_this(), ring);
  launcher->start(
      std::move(transfer), rings->all.at(ring), [run](Flight& flight) { run->prepare(flight); },
      [run](Flight& flight) { run->launch(flight); });
}

}  // namespace hvd::gpu
