// Products of a warp's 16 rows with a matrix in shared memory: on tensor cores for 16-bit types, and otherwise plainly.
#pragma once

#include "pack.h"
#include "paged_plan.h"
#include "ptx.h"

#define OSLO_UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

namespace oslo {

constexpr int kQuad = 4;  // the lanes that share a row

// Its pitch is an odd number of 16 bytes, so that neighbouring rows are in different banks.
template <class T>
struct SharedRows {
  T* data;
  int pitch;

  OSLO_DEVICE T* operator[](int row) const { return data + row * pitch; }
  OSLO_DEVICE SharedRows from(int row, int column = 0) const { return {(*this)[row] + column, pitch}; }
};

template <class T>
constexpr bool kOnTensorCores = ptx::kHasTensorCores && sizeof(T) == 2;

OSLO_DEVICE int lane() { return threadIdx.x % kWarp; }

// (kTileRows, kCols) in fp32, in a warp's registers as ptx.h describes. A lane has two columns in each 8, of two rows.
template <int kCols>
struct WarpTile {
  static constexpr int kBlocks = kCols / 8;
  float blocks[kBlocks][4] = {};

  OSLO_DEVICE static int row(int half) { return lane() / kQuad + 8 * half; }

  // Calls body(column, number) for this lane's part of its upper (0) or lower (1) row.
  template <class Body>
  OSLO_DEVICE void for_row(int half, Body body) {
    OSLO_UNROLLED(block, kBlocks) {
      OSLO_UNROLLED(i, 2) body(8 * block + 2 * (lane() % kQuad) + i, blocks[block][2 * half + i]);
    }
  }

  // += a b'. a: (kTileRows, depth); b: (kCols, depth). The depth is a multiple of kTileDepth.
  template <class T>
  OSLO_DEVICE void add_dot_products(SharedRows<T> a, SharedRows<T> b, int depth) {
    if constexpr (kOnTensorCores<T>) {
      const T* left = a[lane() % 16] + lane() / 16 * 8;
      const T* right = b[lane() % 8 + lane() / 16 * 8] + lane() / 8 % 2 * 8;
#pragma unroll 4
      for (int at = 0; at < depth; at += kTileDepth) {
        uint32_t rows[4], columns[kBlocks / 2][4];
        ptx::load_matrices<false>(left + at, rows);
        OSLO_UNROLLED(pair, kBlocks / 2) ptx::load_matrices<false>(right + 16 * pair * b.pitch + at, columns[pair]);
        OSLO_UNROLLED(pair, kBlocks / 2) add_to_pair<T>(pair, rows, columns[pair]);
      }
    } else {
      for (int at = 0; at < depth; at += kPack) {
        const Pack upper = StoredPack<T>::read(a[row(0)] + at).widened();
        const Pack lower = StoredPack<T>::read(a[row(1)] + at).widened();
        OSLO_UNROLLED(block, kBlocks) OSLO_UNROLLED(i, 2) {
          const Pack column = StoredPack<T>::read(b[8 * block + 2 * (lane() % kQuad) + i] + at).widened();
          OSLO_EACH(j) {
            blocks[block][i] += upper[j] * column[j];
            blocks[block][2 + i] += lower[j] * column[j];
          }
        }
      }
    }
  }

  // += a b. b: (kDepth, kCols).
  template <class T, int kDepth>
  OSLO_DEVICE void add_product(const WarpTile<kDepth>& a, SharedRows<T> b) {
    if constexpr (kOnTensorCores<T>) {
      const T* right = b[lane() % 16] + lane() / 16 * 8;
      OSLO_UNROLLED(step, kDepth / kTileDepth) {
        uint32_t rows[4], columns[4];
        OSLO_UNROLLED(i, 4) {
          const float(&block)[4] = a.blocks[2 * step + i / 2];
          rows[i] = ptx::pair_of<T>(block[i % 2 * 2], block[i % 2 * 2 + 1]);
        }
        OSLO_UNROLLED(pair, kBlocks / 2) {
          ptx::load_matrices<true>(right + kTileDepth * step * b.pitch + 16 * pair, columns);
          add_to_pair<T>(pair, rows, columns);
        }
      }
    } else {
      OSLO_UNROLLED(step, kDepth / 8) OSLO_UNROLLED(i, 2) {
#pragma unroll 1
        for (int partner = 0; partner < kQuad; ++partner) {
          const T* line = b[8 * step + 2 * (lane() % kQuad ^ partner) + i];
          OSLO_UNROLLED(half, 2) {
            const float factor = __shfl_xor_sync(0xffffffff, a.blocks[step][2 * half + i], partner);
            for_row(half, [&](int column, float& sum) { sum += factor * float(line[column]); });
          }
        }
      }
    }
  }

 private:
  template <class T>
  OSLO_DEVICE void add_to_pair(int pair, const uint32_t (&rows)[4], const uint32_t (&columns)[4]) {
    ptx::multiply_add<T>(rows, columns[0], columns[1], blocks[2 * pair]);
    ptx::multiply_add<T>(rows, columns[2], columns[3], blocks[2 * pair + 1]);
  }
};

// Combines a value over the lanes that share a row. The whole warp must call it.
template <class Combine>
OSLO_DEVICE float over_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(0xffffffff, value, 1));
  return combine(value, __shfl_xor_sync(0xffffffff, value, 2));
}

}  // namespace oslo
