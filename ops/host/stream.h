// The tensors of one type, end to end. As a flow, it is their allreduce.
#pragma once

#include "host/flow.h"

namespace hvd {

class Stream final : public Flow {
 public:
  // `transfer` has these rows, and is told of their results.
  Stream(const std::vector<Row>& rows, const Recipe& recipe, Transfer* transfer = nullptr)
      : Flow(recipe), rows_(rows.data()), transfer_(transfer) {
    for (size_t index = 0; index < rows.size(); ++index) {
      if (rows[index].type != recipe.type || rows[index].bytes == 0) continue;
      count += size_t(rows[index].bytes) / item_size(type);
      indexes_.push_back(index);
      ends_.push_back(count);
    }
  }

  // Calls visitor(row's index, its elements, elements before them in the span) for each tensor's part of the span.
  template <class Visitor>
  void each_row(Span span, Visitor visitor) const {
    size_t at = std::upper_bound(ends_.begin(), ends_.end(), span.begin) - ends_.begin();
    for (size_t done = 0; done < span.count; ++at) {
      const size_t first = span.begin + done, part = std::min(ends_[at] - first, span.count - done);
      visitor(indexes_[at], Span{first - (at ? ends_[at - 1] : 0), part}, done);
      done += part;
    }
  }

  // Likewise, with visitor(input, output, elements before them in the span, count).
  template <class Visitor>
  void each(Span span, Visitor visitor) const {
    each_row(span, [&](size_t index, Span elements, size_t done) {
      const Row& row = rows_[index];
      const size_t offset = elements.begin * item_size(type);
      visitor(row.input ? row.input + offset : nullptr, row.output ? row.output + offset : nullptr, done, elements.count);
    });
  }

  bool packs_unchanged() const { return type == wire && recipe.prescale == 1; }

  void pack(Span span, char* to) const {
    each(span, [&](const char* input, char*, size_t at, size_t part) {
      if (!input) fill_neutral(to + at * item, wire, part, recipe.combiner);
      else convert(to + at * item, wire, input, type, part, recipe.prescale);
    });
  }

  void unpack(Span span, const char* from) const {
    each(span, [&](const char*, char* output, size_t at, size_t part) {
      if (output) convert(output, type, from + at * item, wire, part, 1);
    });
  }

  void pack(Span piece, Span part, char* to) const override { pack({piece.begin + part.begin, part.count}, to); }
  void unpack(Span piece, Span part, const char* from) const override {
    unpack({piece.begin + part.begin, part.count}, from);
  }

  void end(Span piece) const override {
    // The loops see a complex number as two, so such uses wait for the end of the transfer.
    if (!transfer_ || item_size(type) != item_size(recipe.type)) return;
    each_row(piece, [&](size_t index, Span elements, size_t) { transfer_->on_summed(index, elements); });
  }

  // A long tensor gets pieces of its own, which need no copy.
  size_t length_from(size_t begin, size_t most) const override {
    constexpr size_t kLongBytes = 256 * 1024;
    if (type != wire) return most;
    for (size_t at = std::upper_bound(ends_.begin(), ends_.end(), begin) - ends_.begin(); at < ends_.size(); ++at) {
      const size_t start = at ? ends_[at - 1] : 0;
      if (start >= begin + most) break;
      const bool is_long = (ends_[at] - std::max(start, begin)) * item >= kLongBytes;
      if (is_long) return std::min(most, (start > begin ? start : ends_[at]) - begin);
    }
    return most;
  }

  Memory memory_of(Span span) const override {
    Memory memory;
    each(span, [&](const char* input, char* output, size_t, size_t part) {
      if (part == span.count && type == wire) memory = {packs_unchanged() ? input : nullptr, output};
    });
    return memory;
  }

 private:
  const Row* rows_;
  Transfer* transfer_;
  std::vector<size_t> indexes_, ends_;
};

}  // namespace hvd
