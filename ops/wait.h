// The clock, and ways to wait that leave the core to training.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cstdint>

namespace hvd {

// Seconds on the clock of Python's time.monotonic().
inline double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return double(time.tv_sec) + 1e-9 * double(time.tv_nsec);
}

inline timespec to_timespec(double seconds) {
  const auto whole = time_t(seconds);
  return {whole, long((seconds - double(whole)) * 1e9)};
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Sleeps while `word` holds `seen`; may return early. It works across processes.
inline void futex_wait(std::atomic<uint32_t>& word, uint32_t seen, double seconds) {
  const timespec limit = to_timespec(seconds);
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &limit, nullptr, 0);
}

inline void futex_wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

inline void sleep_for(double seconds) {
  const timespec sleep = to_timespec(seconds);
  nanosleep(&sleep, nullptr);
}

// For what cannot wake us: a short spin, then sleeps that grow with the wait up to a millisecond.
// For what `is_imminent`, it only yields during the first millisecond.
template <class Condition>
void poll_until(Condition holds, bool is_imminent = false) {
  constexpr double kSpin = 50e-6, kLongestSleep = 1e-3;
  if (holds()) return;
  const double start = now();
  while (!holds()) {
    const double waited = now() - start;
    if (waited < kSpin) relax();
    else if (is_imminent && waited < kLongestSleep) sched_yield();
    else sleep_for(std::min(waited / 16, kLongestSleep));
  }
}

}  // namespace hvd
