// Decides which of the agreed entries share a batch, and the order of the batches.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <unordered_map>
#include <vector>

namespace hvd {

// Python writes them as three int64.
struct Traits {
  int64_t priority, fusion_class, bytes;
};

// Each batch as indexes into `entries`. Higher priority goes first, and then the lower index. A batch takes
// entries of its class from anywhere in the order, so mixed precision still fuses.
inline std::vector<std::vector<int32_t>> fuse(const std::vector<Traits>& entries, int64_t threshold) {
  struct Open {
    size_t batch;
    int64_t bytes;
  };
  std::vector<int32_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return entries[a].priority > entries[b].priority; });
  std::vector<std::vector<int32_t>> batches;
  std::unordered_map<int64_t, Open> open;  // by class
  for (const int32_t index : order) {
    const Traits& entry = entries[index];
    const auto [found, is_first] = open.try_emplace(entry.fusion_class);
    Open& latest = found->second;
    if (is_first || !threshold || latest.bytes + entry.bytes > threshold) {
      latest = {batches.size(), 0};
      batches.emplace_back();
    }
    batches[latest.batch].push_back(index);
    latest.bytes += entry.bytes;
  }
  return batches;
}

}  // namespace hvd
