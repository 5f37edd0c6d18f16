// The threads of one decoding step. All run the same code from its start to its end, and divide the products and the
// heads. pass.h says who does the small work.
#pragma once

#include <deque>
#include <exception>

#include "../rows.h"
#include "../waiting.h"

namespace oslo::decode {

// fp32 activations, with a row for each token. Rows start on cache lines.
struct Rows {
  float* data = nullptr;
  int64_t count = 0, width = 0, pitch = 0;

  float* operator[](int64_t row) const { return data + row * pitch; }
  Rows columns(int64_t first, int64_t number) const { return {data + first, count, number, pitch}; }
  Rows rows(int64_t first, int64_t number) const { return {(*this)[first], number, width, pitch}; }
};

constexpr int64_t kFloatsInLine = 16;

// One thread's part in a step.
class Worker {
 public:
  // Calls body(worker) on each thread, and then throws what `alone` has caught.
  template <class Body>
  static void run([[maybe_unused]] bool is_threaded, Body body) {
    static thread_local Scratch ring[kRing];
    Team team{ring, std::vector<Part>(most_threads())};
#pragma omp parallel if (is_threaded)
    {
      Worker worker(team);
      body(worker);
    }
    if (team.error) std::rethrow_exception(team.error);
  }

  int index() const { return index_; }
  int threads() const { return threads_; }
  void wait() { team_.barrier.wait(threads_); }

  // This thread's part of `total` things, in whole multiples of `unit` but for the last.
  std::pair<int64_t, int64_t> part_of(int64_t total, int64_t unit = 1) const {
    const int64_t units = ceil_div(total, unit);
    return {units * index_ / threads_ * unit, std::min(total, units * (index_ + 1) / threads_ * unit)};
  }

  // Calls body(first, last) for stretches of `total` things, each on some thread, and then waits for all threads.
  // A thread goes through its own part in order. Then it takes from the end of others', since cores differ in speed.
  template <class Body>
  void divide(int64_t total, Body body) {
    if (threads_ == 1) return body(0, total);
    const auto [begin, end] = part_of(total);
    team_.parts[index_].left.store({int32_t(begin), int32_t(end)}, std::memory_order_relaxed);
    for (int turn = 0; turn < std::min(threads_, kMostPartsVisited); ++turn) {
      std::atomic<Stretch>& left = team_.parts[(index_ + turn) % threads_].left;
      for (Stretch seen = left.load(std::memory_order_relaxed); seen.begin < seen.end;) {
        const int32_t count = ceil_div(seen.end - seen.begin, 2);
        const int32_t first = turn == 0 ? seen.begin : seen.end - count;
        const Stretch rest = turn == 0 ? Stretch{first + count, seen.end} : Stretch{seen.begin, first};
        if (!left.compare_exchange_weak(seen, rest, std::memory_order_relaxed)) continue;
        body(first, first + count);
        seen = left.load(std::memory_order_relaxed);
      }
    }
    wait();
  }

  // Memory of this thread's, which lasts until `release` is given an earlier `mark`.
  template <class T>
  T* own(int64_t count) {
    if (used_ == buffers_.size()) buffers_.emplace_back();
    return buffers_[used_++].get<T>(count);
  }
  Rows own_rows(int64_t count, int64_t width) {
    const int64_t pitch = round_up(width, kFloatsInLine);
    return {own<float>(count * pitch), count, width, pitch};
  }
  size_t mark() const { return used_; }
  void release(size_t mark) { used_ = mark; }

  // Memory that all threads get, for one stage to write and the next to read. All must ask, with a `wait` between one
  // request and the next. It lasts for two further requests.
  float* shared(int64_t count) {
    const int slot = requests_++ % kRing;
    Scratch& scratch = team_.ring[slot];
    if (count > capacities_[slot]) {
      if (index_ == 0) scratch.get(count);
      capacities_[slot] = count;
      wait();
    }
    return scratch.get(count);
  }

  // The first thread does the work while the others wait. After a failure nothing more is done this way.
  template <class Work>
  void alone(Work work) {
    if (index_ == 0 && !team_.error) {
      try {
        work();
      } catch (...) {
        team_.error = std::current_exception();
      }
    }
    wait();
  }

 private:
  static constexpr int kRing = 4, kMostPartsVisited = 4;

  struct alignas(8) Stretch {
    int32_t begin, end;
  };

  struct alignas(64) Part {
    std::atomic<Stretch> left{Stretch{0, 0}};
  };

  struct Team {
    Scratch* ring;
    std::vector<Part> parts;  // by thread
    Barrier barrier;
    std::exception_ptr error;
  };

  static int most_threads() {
#ifdef _OPENMP
    return omp_get_max_threads();
#else
    return 1;
#endif
  }

  static std::deque<Scratch>& buffers_of_thread() {
    static thread_local std::deque<Scratch> buffers;
    return buffers;
  }

  explicit Worker(Team& team) : team_(team), buffers_(buffers_of_thread()) {
#ifdef _OPENMP
    index_ = omp_get_thread_num();
    threads_ = omp_get_num_threads();
#endif
  }

  Team& team_;
  std::deque<Scratch>& buffers_;
  size_t used_ = 0;
  int index_ = 0, threads_ = 1;
  int64_t requests_ = 0, capacities_[kRing] = {};
};

}  // namespace oslo::decode
