// The host's side of a kernel: dtype dispatch, the shape of the grid, and a checked launch on the caller's stream.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "../common/kernels.h"

namespace oslo {

constexpr int kWarp = 32, kMaxThreads = 512;
constexpr int kLargestBlock = 1024;  // a kernel that allows this many threads is held to 64 registers
constexpr int kSharedBytesUnasked = 48 << 10;
constexpr int kPack = 8;  // elements that a thread takes at a time: 16 bytes of a 16-bit type

// Where this thread's next kernel runs. Python sets it before each launch.
struct Target {
  int device;
  cudaStream_t stream;
};
inline thread_local Target target;

template <class Body>
void with_type(const View& view, Body body) {
  if (view.dtype == Dtype::kFloat32) return body(float{});
  view.dtype == Dtype::kBFloat16 ? body(__nv_bfloat16{}) : body(__half{});
}

// For a branch and the residual stream that it joins, which is fp32 under autocast and otherwise of the same type.
template <class Body>
void with_types(const View& branch, const View& stream, Body body) {
  if (branch && branch.dtype != stream.dtype) return with_type(branch, [&](auto type) { body(type, float{}); });
  with_type(stream, [&](auto type) { body(type, type); });
}

OSLO_FUNCTION int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Whether each row of the matrix is whole packs that start at multiples of 16 bytes. True if it is absent.
inline bool has_aligned_rows(const View& matrix) {
  if (!matrix) return true;
  const bool starts_aligned = reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0;
  return starts_aligned && matrix.cols % kPack == 0 && (matrix.rows == 1 || matrix.pitch % kPack == 0);
}

// The same for a view whose rows are found by `View::at`.
inline bool has_aligned_strides(const View& view) {
  for (int dim = 0; dim < 3; ++dim)
    if (view.size[dim] > 1 && view.stride[dim] % kPack != 0) return false;
  return reinterpret_cast<uintptr_t>(view.data) % 16 == 0 && view.cols % kPack == 0;
}

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;  // for `ptx::shared_memory`
};

inline int threads_for(int64_t items, int most) {
  return int(std::clamp<int64_t>(ceil_div(items, kWarp) * kWarp, kWarp, most));
}

// Blocks take turns at the rows. If there are partial sums, each block has one row of them.
inline unsigned runs_for(int64_t rows, int64_t most, std::initializer_list<View> partial_sums) {
  for (const View& sums : partial_sums)
    if (sums) return unsigned(sums.rows);
  return unsigned(std::min(rows, most));
}

// A block spans a row. For `for_rows` and `for_packs`.
inline Grid by_rows(const View& matrix, std::initializer_list<View> partial_sums = {}) {
  return {dim3(runs_for(matrix.rows, 1 << 30, partial_sums)), threads_for(ceil_div(matrix.cols, kPack), kMaxThreads)};
}

// A thread stays with one pack of columns. For `own_columns`.
inline Grid by_columns(const View& matrix, std::initializer_list<View> partial_sums = {}) {
  const int64_t packs = ceil_div(matrix.cols, kPack);
  const int threads = threads_for(packs, 128);
  return {dim3(unsigned(ceil_div(packs, threads)), runs_for(matrix.rows, 4096, partial_sums)), threads};
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

inline int attribute(cudaDeviceAttr name, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), Grid grid, Arguments... arguments) {
  if (!grid.blocks.x || !grid.blocks.y) return;
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = target.stream;

  int before;
  check(cudaGetDevice(&before));
  if (before != target.device) check(cudaSetDevice(target.device));
  cudaError_t status = cudaSuccess;
  if (grid.shared_bytes > kSharedBytesUnasked) {
    // Always the most there is: a graph may yet replay a launch that needs more than this one.
    const int most = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, target.device);
    status = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most);
  }
  if (status == cudaSuccess) status = cudaLaunchKernelEx(&config, kernel, arguments...);
  if (before != target.device) check(cudaSetDevice(before));
  check(status);
}

}  // namespace oslo
