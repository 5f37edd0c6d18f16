// The instructions that CUDA C++ has no functions for. The tests' emulator has its own, after the PTX manual.
//
// A warp holds a matrix of 8 x 8 16-bit numbers in one register: lane l has columns 2 * (l % 4) and the next, of row
// l / 4. It holds 16 x 8 sums likewise: the first two of a lane's four are in that row, and the others 8 rows below.
#pragma once

#ifdef __CUDACC__

#include <type_traits>

#include "launch.h"

namespace oslo::ptx {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasTensorCores = false;
#else
constexpr bool kHasTensorCores = true;
#endif

// The bytes that the launch has asked for.
OSLO_DEVICE void* shared_memory() {
  extern __shared__ uint4 memory[];
  return memory;
}

// Four matrices from shared memory. Lane l gives the address of row l % 8 of matrix l / 8.
template <bool kIsTransposed>
OSLO_DEVICE void load_matrices(const void* row, uint32_t (&out)[4]) {
  const uint32_t address = uint32_t(__cvta_generic_to_shared(row));
  if constexpr (kIsTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(address)
                 : "memory");
  }
}

// sums += a b'. a: (16, 16), as its upper left, lower left, upper right and lower right. b: (8, 16), left and right.
template <class T>
OSLO_DEVICE void multiply_add(const uint32_t (&a)[4], uint32_t b_left, uint32_t b_right, float (&sums)[4]) {
#define OSLO_MMA(type)                                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                          \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"          \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right))
  if constexpr (std::is_same_v<T, __half>) {
    OSLO_MMA("f16");
  } else {
    OSLO_MMA("bf16");
  }
#undef OSLO_MMA
}

// Two neighbours in a matrix's row, rounded.
template <class T>
OSLO_DEVICE uint32_t pair_of(float first, float second) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

}  // namespace oslo::ptx

#else
#include <emulated_ptx.h>
#endif
