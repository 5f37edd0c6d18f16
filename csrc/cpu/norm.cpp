// Residual + LayerNorm and RMSNorm. A row is read from memory once; later passes find it in the cache.
#include <cmath>

#include "rows.h"

namespace oslo {

void norm_forward(View x, View weight, View bias, View branch, View branch_bias, View seed, View y, View total,
                  View mean, View rstd, float eps, double p) {
  static thread_local Scratch scratch[3];
  const int64_t cols = x.cols;
  const float *w = columns(scratch[0], weight, cols, 1), *b = columns(scratch[1], bias, cols);
  const float* shift = branch ? columns(scratch[2], branch_bias, cols) : nullptr;
  const Dropout dropout(p, seed);
  with_types(branch, x, [&](auto narrow, auto type) {
    using Branch = decltype(narrow);
    using T = decltype(type);
    for_rows(x, [=](int64_t row, int) {
      const T* in = x.row<T>(row);
      if (const Branch* added = branch.row<Branch>(row)) {
        T* joined = total.row<T>(row);
        const RowMask mask(dropout, row);
        for_vectors(cols, [=](int64_t i, int n) OSLO_INLINE {
          store(joined + i, n, fetch(in + i, n) + (fetch(added + i, n) + load(shift + i, n)) * mask.at(i));
        });
        in = joined;
      }

      float center = 0;
      if (mean) {
        const auto value = [=](int64_t i, int n) OSLO_INLINE { return load(in + i, n); };
        center = mean.row<float>(0)[row] = sum_over(cols, value) / cols;
      }
      // A pass of its own, because E[x^2] - E[x]^2 cancels when the mean is large.
      const float squares = sum_over(cols, [=](int64_t i, int n) OSLO_INLINE {
        const Vec offset = first(n, load(in + i, n) - center);
        return offset * offset;
      });
      const float scale = rstd.row<float>(0)[row] = 1 / std::sqrt(squares / cols + eps);
      const T* next = x.row<T>(row + 1);
      T* out = y.row<T>(row);
      for_vectors(cols, [=](int64_t i, int n) OSLO_INLINE {
        __builtin_prefetch(next + i);
        store(out + i, n, (load(in + i, n) - center) * scale * load(w + i, n) + load(b + i, n));
      });
    });
  });
}

void norm_backward(View dy, View dtotal, View x, View weight, View mean, View rstd, View seed, View dx, View dbranch,
                   View dweight, View dbias, View dbranch_bias, double p) {
  static thread_local Scratch scratch;
  const int64_t cols = x.cols;
  const float* w = columns(scratch, weight, cols, 1);
  const Dropout dropout(p, seed);
  with_types(dbranch, x, [&](auto narrow, auto type) {
    using Branch = decltype(narrow);
    using T = decltype(type);
    for_rows(x, {dweight, dbias, dbranch_bias}, [=](int64_t row, int run) {
      const T *in = x.row<T>(row), *grad = dy.row<T>(row), *past = dtotal.row<T>(row);
      float *dw = dweight.row<float>(run), *db = dbias.row<float>(run), *dshift = dbranch_bias.row<float>(run);
      const float center = mean ? mean.row<float>(0)[row] : 0, scale = rstd.row<float>(0)[row];

      Vec level{}, along{};
      for_vectors(cols, [&](int64_t i, int n) OSLO_INLINE {
        const Vec g = load(grad + i, n), normed = (load(in + i, n) - center) * scale, weighted = g * load(w + i, n);
        level += weighted;
        along += weighted * normed;
        add_to(dw, i, n, g * normed);
        add_to(db, i, n, g);
      });

      const float shift = mean ? sum(level) / cols : 0, slope = sum(along) / cols;
      T* out = dx.row<T>(row);
      Branch* dadded = dbranch.row<Branch>(row);
      const RowMask mask(dropout, row);
      const T *next = x.row<T>(row + 1), *next_grad = dy.row<T>(row + 1);
      for_vectors(cols, [=](int64_t i, int n) OSLO_INLINE {
        __builtin_prefetch(next + i);
        __builtin_prefetch(next_grad + i);
        const Vec normed = (load(in + i, n) - center) * scale;
        Vec result = (load(grad + i, n) * load(w + i, n) - shift - normed * slope) * scale;
        if (past) result += fetch(past + i, n);
        store(out + i, n, result);
        if (dadded) store(dadded + i, n, result *= mask.at(i));
        add_to(dshift, i, n, result);
      });
    });
  });
}

}  // namespace oslo
