#include "host/route.h"

namespace hvd {
namespace {
constexpr size_t kSmallestShare = 32 * 1024;  // bytes; a small piece is not worth a message from every rank of a host
}  // namespace

void Route::start(const Flow& flow, Span slice, Phases& phases, std::function<void()> then) {
  const auto* stream = dynamic_cast<const Stream*>(&flow);
  const bool alone = network_.tiers.size() == 1 && network_.tiers[0].peers.size() == 1 && host_.windows.empty();
  const bool copies = alone && stream && stream->packs_unchanged() && flow.recipe.after.factor == 1;
  if (!copies && !network_.tiers.empty() && slice.count) {
    const size_t each = flow.longest_piece(host_.owners, network_.piece_bytes / flow.item), end = slice.begin + slice.count;
    for (size_t begin = slice.begin; begin < end;) {
      const Span piece = slice.clipped(begin, host_.owners > 1 ? each : flow.length_from(begin, each));
      begin += piece.count;
      network_.pipeline->add(flow, passage_of(flow, piece), phases, begin < end ? nullptr : then);
    }
    if (alone) network_.pipeline->drain();
    return;
  }
  network_.pipeline->drain();
  if (copies) {
    stream->each(slice, [&](const char* input, char* output, size_t, size_t count) {
      if (input && output) convert(output, flow.type, input, flow.type, count, 1);
    });
    flow.end(slice);
  } else if (slice.count) {
    host_.windows.at(0)->run(flow, slice, phases);
  }
  if (then) then();
}

void Route::run(const Flow& flow, Span slice, Phases& phases, Pipeline* beside) {
  if (beside && network_.tiers.empty()) beside->drain();  // a wait in the window moves no pieces
  start(flow, slice, phases, nullptr);
  network_.pipeline->drain(beside);
}

Passage Route::passage_of(const Flow& flow, Span piece) {
  const size_t bytes = piece.count * flow.item;
  const size_t shares = flow.owners ? host_.owners : std::clamp(bytes / kSmallestShare, size_t(1), host_.owners);
  Link link = network_.link;
  link.tag += int(pieces_++ % kTags);
  Window *summing = nullptr, *gathering = nullptr;
  if (!host_.windows.empty()) summing = host_.windows.at(0).get(), gathering = host_.windows.at(1).get();
  const bool has_values = flow.root ? flow.root->is_here : flow.sums;
  return {piece, &schedule_of(flow, bytes / shares), link, summing, gathering, shares, network_.summands.first, has_values};
}

const Schedule& Route::schedule_of(const Flow& flow, size_t bytes) {
  const std::vector<Tier>& tiers = network_.tiers;
  const size_t halving = flow.owners ? 0 : halving_levels(tiers, bytes);
  const auto [found, is_new] = schedules_.try_emplace({flow.root ? flow.root->position + 1 : 0, flow.owners, halving});
  Schedule& schedule = found->second;
  if (is_new && flow.root) schedule = broadcast_schedule(tiers.back(), flow.root->position, halving > 0);
  else if (is_new && flow.owners) schedule = sharing_schedule(tiers, network_.summands);
  else if (is_new) schedule = allreduce_schedule(tiers, network_.summands, halving);
  return schedule;
}

}  // namespace hvd
