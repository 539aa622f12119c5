// The uses of one batch, from being taken out of the queue until they complete.
#pragma once

#include <utility>

#include "queue/queue.h"
#include "update/update.h"

namespace hvd {

struct Phases {
  double pack = 0, reduce = 0, unpack = 0;
};

class Transfer {
 public:
  explicit Transfer(std::vector<Row> own_rows) : rows(std::move(own_rows)) {}
  Transfer(std::shared_ptr<Queue> queue, std::vector<std::shared_ptr<Use>> taken)
      : uses(std::move(taken)), queue_(std::move(queue)) {
    rows.reserve(uses.size());
    for (const auto& use : uses) rows.insert(rows.end(), use->rows.begin(), use->rows.end());
  }

  // These elements of a row hold their results. A use is released as soon as all of its own do.
  void on_summed(size_t row, Span span) {
    if (uses.empty()) return;
    if (row < first_row_) cursor_ = first_row_ = 0;
    for (; row >= first_row_ + uses[cursor_]->rows.size(); ++cursor_) first_row_ += uses[cursor_]->rows.size();
    const std::shared_ptr<Use>& use = uses[cursor_];
    if (use->update) Update::on_summed(use, row - first_row_, span);
    use->bytes_summed += int64_t(span.count * item_size(rows[row].type));
    if (use->bytes_summed == use->bytes) release(use, "");
  }

  // By row, and null where there is none.
  std::vector<char*> residuals() const {
    std::vector<char*> all;
    for (const auto& use : uses) all.insert(all.end(), use->residuals.begin(), use->residuals.end());
    all.resize(rows.size());
    return all;
  }

  void finish(const std::string& error) {
    if (finished_.exchange(true)) return;
    for (const auto& use : uses) release(use, error);
    if (queue_) queue_->free_names(uses);
    const size_t count = uses.size();
    // Here the GIL is not held, and a fork still waits. After a failure, another thread may be reading them.
    if (error.empty()) uses.clear();
    if (queue_) queue_->finished(count);
    finished_at = now();
  }

  std::vector<Row> rows;
  std::vector<std::shared_ptr<Use>> uses;
  int64_t priority = 0, batch_bytes = 0;  // as the ranks have agreed
  Phases phases;
  bool is_timed = false;  // on a GPU, the phases cost events
  size_t ring = 0;
  std::atomic<double> finished_at{0};

 private:
  static void release(const std::shared_ptr<Use>& use, const std::string& error) {
    if (!std::exchange(use->released, true)) complete(use, error);
  }

  std::shared_ptr<Queue> queue_;
  std::atomic<bool> finished_{false};
  size_t cursor_ = 0, first_row_ = 0;  // the use that was last looked up
};

}  // namespace hvd
