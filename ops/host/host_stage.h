// The two ends of a piece's way between hosts that have several ranks: summing it into a share for each owner,
// and gathering the shares again. They go through a window in stretches that stay in the cache, and never wait.
#pragma once

#include "host/window.h"

namespace hvd {

class HostStage {
 public:
  struct Setup {
    const Flow* flow;
    Window* window;
    bool sums;  // or else gathers
    Span piece;
    size_t shares;    // the first so many ranks have one
    size_t summands;  // the most ranks that any host has
    char* own;        // this rank's share
  };

  void begin(const Setup& setup);
  // Returns whether it has moved.
  bool advance();
  bool is_done() const { return read_ == stretches_; }
  Window::Arrival awaited() const { return {setup_.window, tickets_[read_ % 2]}; }

 private:
  Span stretch(size_t owner, size_t index) const;
  void write(size_t index);
  void read(size_t index);

  Setup setup_{};
  std::vector<Span> shares_;
  size_t each_ = 0;  // elements of a stretch
  size_t stretches_ = 0, written_ = 0, read_ = 0;
  size_t turns_[2] = {};
  uint32_t tickets_[2] = {};
  std::vector<const void*> sources_;
};

}  // namespace hvd
