// N-gram blocking for generation.
#include "rows.h"

namespace oslo {

void ngram_block(View tokens, View scores, int size) {
  with_type(scores, [&](auto type) {
    using T = decltype(type);
    for_rows(tokens, [=](int64_t row, int) {
      const int64_t *begin = tokens.row<int64_t>(row), *end = begin + tokens.cols;
      for (const int64_t* start = begin; end - start >= size; ++start) {
        const int64_t next = start[size - 1];
        if (size > 1 && *start != end[1 - size]) continue;
        if (next >= 0 && next < scores.cols && std::equal(end + 1 - size, end, start))
          store(scores.row<T>(row) + next, 1, splat(-kInfinity));
      }
    });
  });
}

}  // namespace oslo
