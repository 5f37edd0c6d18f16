// Waiting for another thread or process that is expected within microseconds, on a machine that may be oversubscribed.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

namespace oslo {

// Spins for a few microseconds. Returns whether `is_done` became true.
template <class Condition>
bool spin_until(Condition is_done) {
  for (int spin = 0; spin < 256; ++spin) {
    if (is_done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  return false;
}

// For the threads of one parallel region. OpenMP's own barrier makes a system call each time.
class Barrier {
 public:
  void wait(int threads) {
    if (threads == 1) return;
    const uint32_t round = round_.load(std::memory_order_relaxed);
    if (arrived_.fetch_add(1, std::memory_order_acq_rel) + 1 == threads) {
      arrived_.store(0, std::memory_order_relaxed);
      round_.store(round + 1, std::memory_order_release);
      return;
    }
    while (!spin_until([&] { return round_.load(std::memory_order_acquire) != round; })) std::this_thread::yield();
  }

 private:
  alignas(64) std::atomic<int> arrived_ = 0;
  alignas(64) std::atomic<uint32_t> round_ = 0;
};

}  // namespace oslo
