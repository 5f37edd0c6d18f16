// A thread's share of a row: 16-byte loads and stores, loops, reductions over a block, and dropout masks.
#pragma once

#include "../common/random.h"
#include "launch.h"

#define OSLO_EACH(lane) _Pragma("unroll") for (int lane = 0; lane < kPack; ++lane)

namespace oslo {

using Real = float;
OSLO_DEVICE float splat(float value) { return value; }
OSLO_DEVICE float exponential(float x) { return __expf(x); }
OSLO_DEVICE float reciprocal(float x) { return __fdividef(1.f, x); }

struct Pack {
  float values[kPack];

  OSLO_DEVICE float& operator[](int lane) { return values[lane]; }
  OSLO_DEVICE float operator[](int lane) const { return values[lane]; }
};

// Columns `at` to `at + count` of a row.
struct Columns {
  int64_t at;
  int count;
};

OSLO_DEVICE Columns columns_from(int64_t at, int64_t end) { return {at, end - at < kPack ? int(end - at) : kPack}; }

// A whole pack as it lies in memory, at a multiple of 16 bytes. `load` and `store` below branch on the alignment, so
// each load has to arrive before the next one starts. These do not, and a thread can have several in flight.
template <class T>
struct alignas(16) StoredPack {
  static constexpr int kWords = kPack * sizeof(T) / sizeof(uint4);
  T values[kPack];

  OSLO_DEVICE static StoredPack read(const T* address) {
    StoredPack stored;
#pragma unroll
    for (int word = 0; word < kWords; ++word)
      reinterpret_cast<uint4*>(stored.values)[word] = reinterpret_cast<const uint4*>(address)[word];
    return stored;
  }

  OSLO_DEVICE float operator[](int lane) const { return float(values[lane]); }

  OSLO_DEVICE Pack widened() const {
    Pack pack;
    OSLO_EACH(lane) pack[lane] = float(values[lane]);
    return pack;
  }
};

template <class T>
OSLO_DEVICE void store_aligned(T* address, const Pack& pack) {
  StoredPack<T> stored;
  OSLO_EACH(lane) stored.values[lane] = T(pack[lane]);
#pragma unroll
  for (int word = 0; word < StoredPack<T>::kWords; ++word)
    reinterpret_cast<uint4*>(address)[word] = reinterpret_cast<const uint4*>(stored.values)[word];
}

OSLO_DEVICE bool is_wide(const void* address, Columns columns) {
  return columns.count == kPack && reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

// Lanes past the columns hold zero, and so do all if the row is null.
template <class T>
OSLO_DEVICE Pack load(const T* row, Columns columns) {
  Pack pack{};
  if (!row) return pack;
  row += columns.at;
  if (is_wide(row, columns)) {
    pack = StoredPack<T>::read(row).widened();
  } else {
    OSLO_EACH(lane) if (lane < columns.count) pack[lane] = float(row[lane]);
  }
  return pack;
}

// Does nothing if the row is null.
template <class T>
OSLO_DEVICE void store(T* row, Columns columns, const Pack& pack) {
  if (!row) return;
  row += columns.at;
  if (is_wide(row, columns)) {
    store_aligned(row, pack);
  } else {
    OSLO_EACH(lane) if (lane < columns.count) row[lane] = T(pack[lane]);
  }
}

// For a parameter or a table, whose type is not worth a kernel of its own. `offset` is where its row starts.
OSLO_DEVICE Pack load_any(const View& view, Columns columns, int64_t offset = 0) {
  columns.at += offset;
  if (view.dtype == Dtype::kFloat32) return load(view.row<float>(0), columns);
  if (view.dtype == Dtype::kFloat16) return load(view.row<__half>(0), columns);
  return load(view.row<__nv_bfloat16>(0), columns);
}

template <class Body>
OSLO_DEVICE void for_rows(const View& matrix, Body body) {
  for (int64_t row = blockIdx.x; row < matrix.rows; row += gridDim.x) body(row);
}

template <class Body>
OSLO_DEVICE void for_packs(int64_t cols, Body body) {
  for (int64_t at = threadIdx.x * kPack; at < cols; at += blockDim.x * kPack) body(columns_from(at, cols));
}

// With `by_columns`, the thread's columns. The count is zero or less for a thread past the end.
OSLO_DEVICE Columns own_columns(int64_t cols) {
  return columns_from((int64_t(blockIdx.x) * blockDim.x + threadIdx.x) * kPack, cols);
}

// Every thread of the block must call it, and gets the same result.
template <class Combine>
OSLO_DEVICE float reduce(float value, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffff, value, distance));
  if (blockDim.x == kWarp) return value;

  __shared__ float warps[kLargestBlock / kWarp];
  __syncthreads();  // the last reduction's results may still be being read
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = warps[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, warps[warp]);
  return value;
}

OSLO_DEVICE float block_sum(float value) {
  return reduce(value, [](float a, float b) { return a + b; });
}

// The largest of some numbers, and the sum of exp(number - largest), in one pass. A number may be -inf.
struct Exponentials {
  float top = kLowest, sum = 0;

  OSLO_DEVICE void add(const Pack& pack, int count) {
    float raised = top;
    OSLO_EACH(lane) if (lane < count) raised = fmaxf(raised, pack[lane]);
    sum *= exponential(top - raised);
    top = raised;
    OSLO_EACH(lane) if (lane < count) sum += exponential(pack[lane] - top);
  }

  OSLO_DEVICE void pool_over_block() {
    const float raised = reduce(top, [](float a, float b) { return fmaxf(a, b); });
    sum = block_sum(sum * exponential(top - raised));
    top = raised;
  }
};

// 0 for a dropped element and 1 / (1 - p) for a kept one.
OSLO_DEVICE Pack dropout_mask(const Dropout& dropout, int64_t row, Columns columns) {
  Pack mask;
  OSLO_EACH(lane) mask[lane] = dropout.scale;
  if (dropout.threshold == 0) return mask;
  const RowDraws draws(dropout.seed, row);
  OSLO_EACH(lane) if (draws.at(uint32_t(columns.at + lane)) < dropout.threshold) mask[lane] = 0;
  return mask;
}

}  // namespace oslo
