// N-gram blocking for generation. A block takes a sequence, and a thread one place where an n-gram starts.
#include "pack.h"

namespace oslo {
namespace {

template <class T>
__global__ void __launch_bounds__(kMaxThreads) ban_repeats(View tokens, View scores, int size) {
  for_rows(tokens, [&](int64_t row) {
    const int64_t* sequence = tokens.row<int64_t>(row);
    const int64_t starts = tokens.cols + 1 - size;  // also where the n-gram that is being completed starts
    for (int64_t start = threadIdx.x; start < starts; start += blockDim.x) {
      int matched = 0;
      while (matched < size - 1 && sequence[start + matched] == sequence[starts + matched]) ++matched;
      const int64_t next = sequence[start + size - 1];
      if (matched == size - 1 && next >= 0 && next < scores.cols) scores.row<T>(row)[next] = T(-kInfinity);
    }
  });
}

}  // namespace

void ngram_block(View tokens, View scores, int size) {
  const Grid grid{by_rows(tokens).blocks, threads_for(tokens.cols, kMaxThreads)};
  with_type(scores, [&](auto type) { launch(ban_repeats<decltype(type)>, grid, tokens, scores, size); });
}

}  // namespace oslo
