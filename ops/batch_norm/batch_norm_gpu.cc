#include "batch_norm/batch_norm_gpu.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

namespace hvd::batch_norm {
namespace {

constexpr int64_t kThreads = 128, kWarp = 32;
constexpr int64_t kFold = 64;  // the numbers that one thread adds, unless the GPU is full without that

std::mutex g_mutex;
// By device and type. Never destroyed: passes may run while the process exits.
auto& g_idle = *new std::map<std::pair<int64_t, int64_t>, std::vector<Workspace>>;

int64_t parts(int64_t count, int64_t each) { return (count + each - 1) / each; }

// Among how many threads a channel's rows, and its places within a row, are divided.
std::pair<int64_t, int64_t> slices_and_lanes(const Workspace& workspace, const Pass& pass, int64_t per_thread) {
  const int64_t most = workspace.most_threads / std::max<int64_t>(pass.channels, 1);
  const int64_t wanted = std::max<int64_t>(std::min(parts(pass.outer * pass.inner, per_thread), most), 1);
  const int64_t lanes = std::clamp<int64_t>(pass.inner, 1, std::max(wanted / kWarp * kWarp, kWarp));
  return {std::max<int64_t>(std::min<int64_t>(pass.outer, wanted / lanes), 1), lanes};
}

template <class... Arguments>
void launch(const Workspace& workspace, void* kernel, int64_t threads, Arguments... arguments) {
  void* pointers[] = {&arguments...};
  const auto blocks = unsigned(parts(threads, kThreads));
  const gpu::Driver& driver = workspace.driver;
  driver.check(driver.launch(kernel, blocks, 1, 1, kThreads, 1, 1, 0, workspace.stream, pointers, nullptr));
}

}  // namespace

void measure(const Workspace& workspace, const Pass& pass, double* two_rows) {
  const gpu::CurrentContext current(workspace.driver, workspace.context);
  const auto [slices, lanes] = slices_and_lanes(workspace, pass, kFold);
  const int64_t columns = 2 * pass.channels;
  int64_t rows = slices * lanes;
  char *source = workspace.scratch[0], *spare = workspace.scratch[1];
  launch(workspace, workspace.measure_channels, rows * pass.channels, pass, slices, lanes,
         rows > 1 ? source : workspace.pinned);
  while (rows > 1) {
    const int64_t fewer = parts(rows, kFold);
    launch(workspace, workspace.fold_rows, fewer * columns, source, rows, columns, fewer,
           fewer > 1 ? spare : workspace.pinned);
    rows = fewer;
    std::swap(source, spare);
  }
  workspace.driver.check(workspace.driver.synchronize(workspace.stream));
  std::memcpy(two_rows, workspace.pinned, columns * sizeof(double));
}

void apply(const Workspace& workspace, const Pass& pass, const double* sums) {
  const gpu::CurrentContext current(workspace.driver, workspace.context);
  std::memcpy(workspace.pinned, sums, kSumRows * pass.channels * sizeof(double));
  char* lines = workspace.scratch[0];
  launch(workspace, workspace.finish_channels, pass.channels, pass, workspace.pinned, lines);
  if (pass.result.address) {
    const auto [slices, lanes] = slices_and_lanes(workspace, pass, 4);
    launch(workspace, workspace.apply_lines, slices * lanes * pass.channels, pass, slices, lanes, lines);
  }
  workspace.driver.check(workspace.driver.synchronize(workspace.stream));
}

Loan::Loan(const Pass& pass, Workspace (*make)(const Pass&)) : device_and_type_(pass.device, pass.dtype) {
  std::unique_lock<std::mutex> lock(g_mutex);
  std::vector<Workspace>& idle = g_idle[device_and_type_];
  const auto fits = [&](const Workspace& each) { return each.most_channels >= pass.channels; };
  if (const auto found = std::find_if(idle.begin(), idle.end(), fits); found != idle.end()) {
    workspace = *found;
    idle.erase(found);
    return;
  }
  lock.unlock();
  workspace = make(pass);
}

Loan::~Loan() {
  const std::lock_guard<std::mutex> lock(g_mutex);
  g_idle[device_and_type_].push_back(workspace);
}

}  // namespace hvd::batch_norm
