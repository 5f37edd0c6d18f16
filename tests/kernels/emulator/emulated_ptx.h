// The functions of csrc/cuda/ptx.h. Which lane has which element is as the PTX manual gives it, under "Matrix Fragments
// for mma.m16n8k16 with floating point type" and "ldmatrix".
#pragma once

#include <cuda_runtime.h>

namespace oslo::ptx {

constexpr bool kHasTensorCores = true;

inline void* shared_memory() { return emulator::shared.data(); }

template <bool kIsTransposed>
void load_matrices(const void* row, uint32_t (&out)[4]) {
  emulator::require(emulator::is_shared(row, 16) && reinterpret_cast<uintptr_t>(row) % 16 == 0);
  const uint16_t* const* rows = emulator::exchange(static_cast<const uint16_t*>(row));
  const unsigned group = threadIdx.x % 32 >> 2, member = threadIdx.x % 4;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    const auto at = [&](unsigned column) -> uint32_t {
      return kIsTransposed ? rows[column][group] : rows[group][column];
    };
    out[matrix] = at(2 * member) | at(2 * member + 1) << 16;
  }
}

template <class T>
void multiply_add(const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right, float (&sums)[4]) {
  struct Fragments {
    float a[8], b[4];
  } own;
  const uint32_t b[] = {b_left, b_right};
  for (int i = 0; i < 8; ++i) own.a[i] = float(reinterpret_cast<const T*>(a)[i]);
  for (int i = 0; i < 4; ++i) own.b[i] = float(reinterpret_cast<const T*>(b)[i]);
  const Fragments* lanes = emulator::exchange(own);
  for (int i = 0; i < 4; ++i) {
    const unsigned row = (threadIdx.x % 32 >> 2) + (i < 2 ? 0 : 8), column = threadIdx.x % 4 * 2 + (i & 1);
    for (int k = 0; k < 16; ++k) {
      const float left = lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2];
      sums[i] += left * lanes[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
    }
  }
}

template <class T>
uint32_t pair_of(float first, float second) {
  const T pair[] = {T(first), T(second)};
  uint32_t word;
  std::memcpy(&word, pair, sizeof(word));
  return word;
}

}  // namespace oslo::ptx
