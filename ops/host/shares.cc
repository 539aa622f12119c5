#include "host/shares.h"

namespace hvd {
namespace {

constexpr size_t kRememberedPieces = 16;
constexpr size_t kMostUneven = 2;  // a share of a piece may be so many times its usual length

char* offset_by(char* memory, int64_t bytes) { return memory ? memory + bytes : nullptr; }

Recipe copying(DType type) { return {type, type, Combiner::kSum, 1, {}}; }

}  // namespace

Shares::Shares(const Recipe& recipe, const Members& members) : Flow(recipe), members_(members) {
  owners = members.order.size();
  summed_.rows.resize(owners);
  gathered_.rows.resize(owners);
}

std::unique_ptr<Flow> Shares::reducescatter(const Transfer& transfer, const Recipe& recipe, const Members& members,
                                            const ShareSizes& sizes) {
  auto flow = std::make_unique<Shares>(recipe, members);
  for (size_t index = 0; index < transfer.rows.size(); ++index) {
    const Row& row = transfer.rows[index];
    int64_t offset = 0;
    for (size_t member = 0; member < flow->owners; offset += sizes[index][member++]) {
      char* output = member == members.own ? row.output : nullptr;
      flow->summed_.rows[member].push_back({offset_by(row.input, offset), output, sizes[index][member], row.type, kCpu});
    }
  }
  flow->gathers = false;
  flow->lay_out(flow->summed_, recipe);
  return flow;
}

std::unique_ptr<Flow> Shares::allgather(const Transfer& transfer, const Members& members, const ShareSizes& sizes) {
  auto flow = std::make_unique<Shares>(copying(DType::kUint8), members);
  for (size_t index = 0; index < transfer.rows.size(); ++index) {
    const Row& row = transfer.rows[index];
    int64_t offset = 0;
    for (size_t member = 0; member < flow->owners; offset += sizes[index][member++]) {
      char* input = member == members.own ? row.input : nullptr;
      flow->gathered_.rows[member].push_back(
          {input, offset_by(row.output, offset), sizes[index][member], DType::kUint8, kCpu});
    }
  }
  flow->sums = false;
  flow->lay_out(flow->gathered_, flow->recipe);
  return flow;
}

std::unique_ptr<Flow> Shares::update(const Transfer& transfer, const Recipe& recipe, const Members& members, bool sums) {
  auto flow = std::make_unique<Shares>(recipe, members);
  const Use& use = *transfer.uses.at(0);
  for (size_t index = 0; index < use.rows.size(); ++index) {
    const Row& row = use.rows[index];
    const size_t item = item_size(row.type);
    for (size_t member = 0; member < flow->owners; ++member) {
      const Span shard = shard_of(size_t(row.bytes) / item, member, flow->owners);
      const auto bytes = int64_t(shard.count * item);
      char* gradient = row.input + shard.begin * item;
      char* weight = use.update->targets[index].operands.weight + shard.begin * item;
      flow->summed_.rows[member].push_back({gradient, gradient, bytes, row.type, kCpu});
      flow->gathered_.rows[member].push_back({weight, member == members.own ? nullptr : weight, bytes, row.type, kCpu});
    }
  }
  use.update->applied = true;
  flow->updated_ = &use;
  flow->sums = sums;
  flow->lay_out(flow->summed_, recipe);
  flow->lay_out(flow->gathered_, copying(recipe.type));
  return flow;
}

void Shares::lay_out(Side& side, const Recipe& recipe) {
  count = 0;
  lengths_.clear();
  for (const std::vector<Row>& rows : side.rows) {
    side.streams.emplace_back(rows, recipe);
    count += lengths_.emplace_back(side.streams.back().count);
  }
}

Span Shares::stretch(size_t member, Span piece) const {
  const size_t length = lengths_[member], unit = kAlignment / item;
  const auto place = [&](size_t at) {
    return at == count ? length : size_t(__uint128_t(length) * at / count) / unit * unit;
  };
  const size_t begin = place(piece.begin);
  return {begin, place(piece.begin + piece.count) - begin};
}

const std::vector<size_t>& Shares::bounds(Span piece) const {
  if (const auto found = bounds_.find(piece.begin); found != bounds_.end()) return found->second;
  if (bounds_.size() >= kRememberedPieces) bounds_.erase(bounds_.begin());
  std::vector<size_t>& made = bounds_[piece.begin] = {0};
  for (const size_t member : members_.order) made.push_back(made.back() + stretch(member, piece).count);
  return made;
}

// Where a few members have most of the values, one share would get most of a piece, whatever the number of shares.
size_t Shares::longest_piece(size_t shares, size_t each) const {
  std::vector<size_t> lengths(shares);
  for (size_t index = 0; index < owners; ++index) lengths[index * shares / owners] += lengths_[members_.order[index]];
  const size_t longest = *std::max_element(lengths.begin(), lengths.end());
  return std::min(shares * each, size_t(__uint128_t(kMostUneven * each) * count / longest));
}

size_t Shares::bound(Span piece, size_t index, size_t parts) const { return bounds(piece)[index * owners / parts]; }

// Calls visitor(member, elements of its stream, elements before them in the part).
template <class Visitor>
void Shares::each_member(Span piece, Span part, Visitor visitor) const {
  const std::vector<size_t>& starts = bounds(piece);
  size_t index = std::upper_bound(starts.begin(), starts.end(), part.begin) - starts.begin() - 1;
  for (size_t done = 0; done < part.count; ++index) {
    const Span all = stretch(members_.order[index], piece);
    const Span elements = all.clipped(all.begin + part.begin + done - starts[index], part.count - done);
    visitor(members_.order[index], elements, done);
    done += elements.count;
  }
}

void Shares::pack(Span piece, Span part, char* to) const {
  each_member(piece, part, [&](size_t member, Span span, size_t done) {
    summed_.streams[member].pack(span, to + done * item);
  });
}

void Shares::turn_around(Span piece, char* own) const {
  const Stream& result = (sums ? summed_ : gathered_).streams[members_.own];
  const Span span = stretch(members_.own, piece);
  if (sums) result.unpack(span, own);
  if (updated_) {
    result.each_row(span, [&](size_t row, Span elements, size_t) {
      updated_->update->apply_to_shard(updated_->rows[row], row, elements);
    });
  }
  if (gathers) gathered_.streams[members_.own].pack(span, own);
}

void Shares::unpack(Span piece, Span part, const char* from) const {
  each_member(piece, part, [&](size_t member, Span span, size_t done) {
    gathered_.streams[member].unpack(span, from + done * item);
  });
}

}  // namespace hvd
