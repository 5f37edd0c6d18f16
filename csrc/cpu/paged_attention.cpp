// Attention for one new token in each row, over keys and values that are read where the paged cache keeps them.
#include <atomic>
#include <stdexcept>

#include "matvec.h"
#include "products.h"
#include "scores.h"

namespace oslo {
namespace {

constexpr int64_t kLongestRun = 24;  // keys: the next run comes from memory while this one is multiplied

// One KV head's keys, or its values, for the tokens of one row.
template <class T>
struct Pages {
  const T* data;  // the head's features in slot 0
  const int64_t* slots;
  int64_t pitch, head_dim;

  // Calls body(position, first token's features, count) for each run of tokens that lie in consecutive slots.
  template <class Body>
  void for_runs(Span span, Body body) const {
    prefetch(span.begin, std::min(span.end, span.begin + kLongestRun));
    for (int64_t begin = span.begin, end; begin < span.end; begin = end) {
      const int64_t limit = std::min(span.end, begin + kLongestRun);
      end = begin + 1;
      while (end < limit && slots[end] == slots[end - 1] + 1) ++end;
      prefetch(begin + kLongestRun, std::min(span.end, end + kLongestRun));
      body(begin, data + slots[begin] * pitch, end - begin);
    }
  }

  OSLO_INLINE void prefetch(int64_t begin, int64_t end) const {
    for (int64_t position = begin; position < end; ++position) {
      for (int64_t i = 0; i < head_dim; i += 64 / sizeof(T)) __builtin_prefetch(data + slots[position] * pitch + i);
    }
  }
};

struct Problem {
  View q, k, v, mask, storage, slots, out;
  float scale;
  int window;

  int64_t kv_heads() const { return k.size[1]; }
  int64_t group_size() const { return q.size[1] / kv_heads(); }
  const int64_t* slots_of(int64_t row) const { return slots.row<int64_t>(row); }

  // The positions that are neither padding nor beyond the window.
  Band band_of(int64_t row) const {
    const int64_t *begin = slots_of(row), *end = begin + slots.cols;
    const int64_t tokens = end - std::partition_point(begin, end, [](int64_t slot) { return slot == 0; });
    return {true, std::max<int64_t>(window ? std::min<int64_t>(window, tokens) : tokens, 1), 1, slots.cols};
  }

  bool fits() const {
    const int64_t batch = q.size[0], heads = q.size[1], head_dim = q.cols;
    for (const View* view : {&q, &k, &v, &storage, &out}) {
      if (!*view || view->dtype != q.dtype || !has_plain_rows(*view)) return false;
    }
    for (const View* view : {&k, &v}) {
      const int64_t shape[] = {batch, kv_heads(), 1, head_dim};
      if (!std::equal(shape, shape + 4, view->size)) return false;
    }
    if (q.size[2] != 1 || heads % kv_heads() || storage.cols != 2 * kv_heads() * head_dim) return false;
    if (out.rows != batch * heads || out.cols != head_dim) return false;
    if (!slots || slots.dtype != Dtype::kInt64 || !has_plain_rows(slots) || slots.rows != batch) return false;
    if (mask) {
      const bool has_shape = (mask.size[0] == 1 || mask.size[0] == batch) &&
                             (mask.size[1] == 1 || mask.size[1] == heads) && mask.size[2] == 1 &&
                             mask.cols == slots.cols;
      if (!has_shape || !has_plain_rows(mask) || mask.dtype == Dtype::kFloat16 || mask.dtype == Dtype::kInt64)
        return false;
    }
    const auto is_in_storage = [&](int64_t slot) { return 0 < slot && slot < storage.rows; };
    for (int64_t row = 0; row < batch; ++row) {
      const Span span = band_of(row).of(0);
      if (!std::all_of(slots_of(row) + span.begin, slots_of(row) + span.end, is_in_storage)) return false;
    }
    return true;
  }
};

template <class T>
void store_new_token(const Problem& problem, int64_t row) {
  const int64_t head_dim = problem.q.cols;
  T* target = problem.storage.row<T>(problem.slots_of(row)[problem.slots.cols - 1]);
  for (const View* source : {&problem.k, &problem.v}) {
    for (int64_t head = 0; head < problem.kv_heads(); ++head)
      target = std::copy_n(source->at<T>(row, head, 0), head_dim, target);
  }
}

// All the query heads that share one KV head, so that its keys and values are read once.
template <class T>
void attend_group(const Problem& problem, int64_t row, int64_t kv_head) {
  static thread_local Scratch scratch[4];
  const int64_t head_dim = problem.q.cols, group_size = problem.group_size(), first_head = kv_head * group_size;
  const Band band = problem.band_of(row);
  const auto mask_of = [&](int64_t member) { return QueryMask(problem.mask, band, row, first_head + member, 0); };

  Span span{band.keys, 0};  // that any of the heads reaches
  for (int64_t member = 0; member < group_size; ++member) {
    const Span reach = mask_of(member).reach();
    if (reach.begin < reach.end) span = {std::min(span.begin, reach.begin), std::max(span.end, reach.end)};
  }
  span.begin = std::min(std::max(span.begin, band.of(0).begin), span.end);

  const int64_t score_pitch = round_up(span.end - span.begin, kLanes) + kLanes;
  float* queries = scratch[0].get(group_size * head_dim);
  float* scores = scratch[1].get(group_size * score_pitch);
  float* sums = scratch[2].get(group_size * head_dim);
  float* shares = scratch[3].get(group_size);
  std::fill_n(scores, group_size * score_pitch, 0.f);
  std::fill_n(sums, group_size * head_dim, 0.f);
  for (int64_t member = 0; member < group_size; ++member)
    convert(problem.q.at<T>(row, first_head + member, 0), head_dim, queries + member * head_dim);

  const int64_t pitch = problem.storage.pitch;
  const T* slot_zero = problem.storage.row<T>(0);
  const Pages<T> keys{slot_zero + kv_head * head_dim, problem.slots_of(row), pitch, head_dim};
  const Pages<T> values{keys.data + problem.kv_heads() * head_dim, keys.slots, pitch, head_dim};

  keys.for_runs(span, [&](int64_t position, const T* run, int64_t count) {
    add_matvec(Operand<T>{run, count, head_dim, pitch, false}, queries, scores + (position - span.begin), group_size,
               head_dim, score_pitch);
  });
  for (int64_t member = 0; member < group_size; ++member) {
    float* line = scores + member * score_pitch;
    shares[member] = mask_of(member).exponentiate(line, problem.scale, span, line);
  }
  values.for_runs(span, [&](int64_t position, const T* run, int64_t count) {
    add_matvec(Operand<T>{run, head_dim, count, pitch, true}, scores + (position - span.begin), sums, group_size,
               score_pitch, head_dim);
  });
  for (int64_t member = 0; member < group_size; ++member) {
    T* target = problem.out.row<T>(row * problem.q.size[1] + first_head + member);
    convert(sums + member * head_dim, head_dim, target, shares[member]);
  }
}

// Some KV heads of one row, for one thread.
struct Task {
  int64_t row, first_kv_head, kv_heads, tokens;
};

// A slot holds all heads, so a thread that takes a whole row reads memory in order. Only a row that would keep the
// other threads waiting is divided by head. The largest tasks come first, so that the threads finish together.
std::vector<Task> tasks_of(const Problem& problem, int threads) {
  const int64_t batch = problem.q.size[0], kv_heads = problem.kv_heads();
  int64_t all_tokens = 0;
  for (int64_t row = 0; row < batch; ++row) all_tokens += problem.band_of(row).window;
  std::vector<Task> tasks;
  for (int64_t row = 0; row < batch; ++row) {
    const int64_t tokens = problem.band_of(row).window;
    const int64_t count = threads > 1 && 2 * threads * tokens > all_tokens ? 1 : kv_heads;
    for (int64_t head = 0; head < kv_heads; head += count) tasks.push_back({row, head, count, tokens});
  }
  std::stable_sort(tasks.begin(), tasks.end(), [](const Task& a, const Task& b) {
    return a.kv_heads * a.tokens > b.kv_heads * b.tokens;
  });
  return tasks;
}

}  // namespace

void paged_attention(View q, View k, View v, View mask, View slots, View storage, View out, float scale, int window) {
  const Problem problem{q, k, v, mask, storage, slots, out, scale, window};
  if (!problem.fits()) throw std::invalid_argument("The paged cache or the attention mask does not fit this batch.");
  const int64_t batch = q.size[0];
  const int threads = threads_for(batch * problem.kv_heads(), 2 * q.rows * slots.cols * q.cols);
  const std::vector<Task> tasks = tasks_of(problem, threads);
  std::atomic<size_t> next = 0;
  with_type(q, [&](auto type) {
    using T = decltype(type);
    for (int64_t row = 0; row < batch; ++row) store_new_token<T>(problem, row);
    in_parallel(threads, [&](int) {
      for (size_t index; (index = next++) < tasks.size();) {
        const Task& task = tasks[index];
        for (int64_t i = 0; i < task.kv_heads; ++i) attend_group<T>(problem, task.row, task.first_kv_head + i);
      }
    });
  });
}

}  // namespace oslo
