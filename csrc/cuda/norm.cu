// Residual + LayerNorm and RMSNorm. A block takes a row, whose later passes find it in the cache.
#include "pack.h"

namespace oslo {
namespace {

// A block's partial sums. A thread keeps those of its first pack in registers, which covers rows of 4096 columns.
class ColumnSums {
 public:
  OSLO_DEVICE explicit ColumnSums(const View& sums) : row_(sums.row<float>(blockIdx.x)), cols_(sums.cols) {
    for_packs(cols_, [&](Columns columns) { store(row_, columns, Pack{}); });
  }

  OSLO_DEVICE void add(Columns columns, const Pack& pack) {
    if (columns.at == threadIdx.x * kPack) {
      OSLO_EACH(lane) first_[lane] += pack[lane];
      return;
    }
    Pack sums = load(row_, columns);
    OSLO_EACH(lane) sums[lane] += pack[lane];
    store(row_, columns, sums);
  }

  OSLO_DEVICE void finish() {
    if (threadIdx.x * kPack < cols_) store(row_, columns_from(threadIdx.x * kPack, cols_), first_);
  }

 private:
  float* row_;
  int64_t cols_;
  Pack first_{};
};

OSLO_DEVICE Pack load_weight(const View& weight, Columns columns) {
  return weight ? load_any(weight, columns) : Pack{{1, 1, 1, 1, 1, 1, 1, 1}};
}

template <class Branch, class T>
__global__ void __launch_bounds__(kMaxThreads)
    forward(View x, View weight, View bias, View branch, View branch_bias, View y, View total, View mean, View rstd,
            float eps, Dropout dropout) {
  for_rows(x, [&](int64_t row) {
    if (branch) {
      for_packs(x.cols, [&](Columns columns) {
        Pack v = load(x.row<T>(row), columns);
        const Pack added = load(branch.row<Branch>(row), columns), shift = load_any(branch_bias, columns);
        const Pack mask = dropout_mask(dropout, row, columns);
        OSLO_EACH(lane) v[lane] += (added[lane] + shift[lane]) * mask[lane];
        store(total.row<T>(row), columns, v);
      });
    }
    const T* in = branch ? total.row<T>(row) : x.row<T>(row);  // a thread reads only what it wrote itself

    float center = 0;
    if (mean) {
      for_packs(x.cols, [&](Columns columns) {
        const Pack v = load(in, columns);
        OSLO_EACH(lane) center += v[lane];
      });
      center = block_sum(center) / x.cols;
    }
    // A pass of its own, because E[x^2] - E[x]^2 cancels when the mean is large.
    float squares = 0;
    for_packs(x.cols, [&](Columns columns) {
      const Pack v = load(in, columns);
      OSLO_EACH(lane) if (lane < columns.count) squares += (v[lane] - center) * (v[lane] - center);
    });
    const float scale = rsqrtf(block_sum(squares) / x.cols + eps);
    if (threadIdx.x == 0) {
      if (mean) mean.row<float>(0)[row] = center;
      rstd.row<float>(0)[row] = scale;
    }
    for_packs(x.cols, [&](Columns columns) {
      Pack v = load(in, columns);
      const Pack w = load_weight(weight, columns), b = load_any(bias, columns);
      OSLO_EACH(lane) v[lane] = (v[lane] - center) * scale * w[lane] + b[lane];
      store(y.row<T>(row), columns, v);
    });
  });
}

template <class Branch, class T>
__global__ void __launch_bounds__(kMaxThreads)
    backward(View dy, View dtotal, View x, View weight, View mean, View rstd, View dx, View dbranch, View dweight,
             View dbias, View dbranch_bias, Dropout dropout) {
  ColumnSums weight_sums(dweight), bias_sums(dbias), branch_sums(dbranch_bias);
  for_rows(x, [&](int64_t row) {
    const float center = mean ? mean.row<float>(0)[row] : 0, scale = rstd.row<float>(0)[row];
    float level = 0, along = 0;
    for_packs(x.cols, [&](Columns columns) {
      const Pack g = load(dy.row<T>(row), columns), w = load_weight(weight, columns);
      Pack v = load(x.row<T>(row), columns);
      OSLO_EACH(lane) {
        v[lane] = (v[lane] - center) * scale * g[lane];
        level += g[lane] * w[lane];
        along += v[lane] * w[lane];
      }
      weight_sums.add(columns, v);
      bias_sums.add(columns, g);
    });

    const float shift = mean ? block_sum(level) / x.cols : 0, slope = block_sum(along) / x.cols;
    for_packs(x.cols, [&](Columns columns) {
      const Pack g = load(dy.row<T>(row), columns), v = load(x.row<T>(row), columns), w = load_weight(weight, columns);
      Pack result = load(dtotal.row<T>(row), columns);
      OSLO_EACH(lane) result[lane] += (g[lane] * w[lane] - shift - (v[lane] - center) * scale * slope) * scale;
      store(dx.row<T>(row), columns, result);
      const Pack mask = dropout_mask(dropout, row, columns);
      OSLO_EACH(lane) result[lane] *= mask[lane];
      store(dbranch.row<Branch>(row), columns, result);
      branch_sums.add(columns, result);
    });
  });
  weight_sums.finish();
  bias_sums.finish();
  branch_sums.finish();
}

// The usual case of `backward`: aligned rows, no dropout and no branch bias. A thread has one pack of each row. It
// reads that pack of all three inputs at once, and keeps it in registers while the block adds up the row.
template <class T, bool kIsCentered>
__global__ void __launch_bounds__(kLargestBlock)
    backward_in_registers(View dy, View dtotal, View x, View weight, View mean, View rstd, View dx, View dweight,
                          View dbias) {
  const bool has_pack = threadIdx.x * kPack < x.cols;
  // A thread past the end is there for the sums. It reads the first pack, with a weight of zero.
  const int at = has_pack ? threadIdx.x * kPack : 0;
  const Pack w = has_pack ? load_weight(weight, {at, kPack}) : Pack{};
  const float share = 1.f / x.cols;
  Pack weight_sums{}, bias_sums{};

  for_rows(x, [&](int64_t row) {
    const auto g = StoredPack<T>::read(static_cast<const T*>(dy.data) + row * dy.pitch + at);
    const auto v = StoredPack<T>::read(static_cast<const T*>(x.data) + row * x.pitch + at);
    StoredPack<T> passed{};
    if (dtotal) passed = StoredPack<T>::read(static_cast<const T*>(dtotal.data) + row * dtotal.pitch + at);
    const float center = kIsCentered ? static_cast<const float*>(mean.data)[row] : 0;
    const float scale = static_cast<const float*>(rstd.data)[row];

    float level = 0, along = 0;
    OSLO_EACH(lane) {
      const float product = (v[lane] - center) * scale * g[lane];
      along += product * w[lane];
      weight_sums[lane] += product;
      if (kIsCentered) {
        level += g[lane] * w[lane];
        bias_sums[lane] += g[lane];
      }
    }
    const float shift = kIsCentered ? block_sum(level) * share : 0, slope = block_sum(along) * share;

    Pack result;
    OSLO_EACH(lane) {
      result[lane] = passed[lane] + (g[lane] * w[lane] - shift - (v[lane] - center) * scale * slope) * scale;
    }
    if (has_pack) store_aligned(static_cast<T*>(dx.data) + row * dx.pitch + at, result);
  });
  if (has_pack && dweight) store_aligned(dweight.row<float>(blockIdx.x) + at, weight_sums);
  if (has_pack && dbias) store_aligned(dbias.row<float>(blockIdx.x) + at, bias_sums);
}

}  // namespace

void norm_forward(View x, View weight, View bias, View branch, View branch_bias, View seed, View y, View total,
                  View mean, View rstd, float eps, double p) {
  with_types(branch, x, [&](auto narrow, auto type) {
    launch(forward<decltype(narrow), decltype(type)>, by_rows(x), x, weight, bias, branch, branch_bias, y, total, mean,
           rstd, eps, Dropout(p, seed));
  });
}

void norm_backward(View dy, View dtotal, View x, View weight, View mean, View rstd, View seed, View dx, View dbranch,
                   View dweight, View dbias, View dbranch_bias, double p) {
  const auto matrices = {dy, dtotal, x, dx, dweight, dbias};
  const bool is_aligned = std::all_of(matrices.begin(), matrices.end(), has_aligned_rows);
  const bool is_usual = x && !dbranch && !dbranch_bias && (mean || !dbias);
  if (is_aligned && is_usual && x.cols <= kLargestBlock * kPack) {
    const Grid grid{by_rows(x, {dweight, dbias}).blocks, threads_for(x.cols / kPack, kLargestBlock)};
    return with_type(x, [&](auto type) {
      using T = decltype(type);
      const auto layer_norm = backward_in_registers<T, true>, rms_norm = backward_in_registers<T, false>;
      launch(mean ? layer_norm : rms_norm, grid, dy, dtotal, x, weight, mean, rstd, dx, dweight, dbias);
    });
  }
  with_types(dbranch, x, [&](auto narrow, auto type) {
    launch(backward<decltype(narrow), decltype(type)>, by_rows(x, {dweight, dbias, dbranch_bias}), dy, dtotal, x,
           weight, mean, rstd, dx, dbranch, dweight, dbias, dbranch_bias, Dropout(p, seed));
  });
}

}  // namespace oslo
