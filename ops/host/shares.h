// The flows in which each member has its own share of every tensor: a reducescatter, an allgather, and the
// sharded update, which is one after the other. Part j of each piece is the next stretch of member order[j]'s shares.
// A piece takes the same fraction of every member's, so unequal shares need no padding.
#pragma once

#include <map>

#include "host/stream.h"

namespace hvd {

struct Members {
  std::vector<size_t> order;
  size_t own;
};

// For each row, the bytes of each member's share.
using ShareSizes = std::vector<std::vector<int64_t>>;

class Shares final : public Flow {
 public:
  static std::unique_ptr<Flow> reducescatter(const Transfer&, const Recipe&, const Members&, const ShareSizes&);
  static std::unique_ptr<Flow> allgather(const Transfer&, const Members&, const ShareSizes&);
  // Of the transfer's one use. Without `sums`, its gradients hold them already.
  static std::unique_ptr<Flow> update(const Transfer&, const Recipe&, const Members&, bool sums);

  Shares(const Recipe& recipe, const Members& members);

  size_t longest_piece(size_t shares, size_t each) const override;
  size_t bound(Span piece, size_t index, size_t parts) const override;
  void pack(Span piece, Span part, char* to) const override;
  void turn_around(Span piece, char* own) const override;
  void unpack(Span piece, Span part, const char* from) const override;

 private:
  struct Side {
    std::vector<std::vector<Row>> rows;  // by member
    std::vector<Stream> streams;
  };

  void lay_out(Side& side, const Recipe& recipe);
  Span stretch(size_t member, Span piece) const;
  const std::vector<size_t>& bounds(Span piece) const;
  template <class Visitor>
  void each_member(Span piece, Span part, Visitor visitor) const;

  const Members& members_;
  Side summed_, gathered_;
  const Use* updated_ = nullptr;
  std::vector<size_t> lengths_;                           // by member
  mutable std::map<size_t, std::vector<size_t>> bounds_;  // of the latest pieces, by their first elements
};

}  // namespace hvd
