// A tensor's memory, as the kernels see it.
#pragma once

#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define OSLO_FUNCTION __host__ __device__ __forceinline__
#define OSLO_DEVICE __device__ __forceinline__
#else
#define OSLO_FUNCTION __attribute__((always_inline)) inline
#define OSLO_DEVICE OSLO_FUNCTION
#endif

namespace oslo {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

enum class Dtype { kFloat32, kBFloat16, kFloat16, kInt64, kBool, kUInt8 };

// An optional argument that is absent has no data.
struct View {
  void* data;
  Dtype dtype;
  // Always four dimensions: missing ones are added in front, and further ones are folded into the first.
  int64_t size[4], stride[4];
  // The same memory as a matrix, if the leading dimensions are evenly spaced.
  int64_t rows, cols, pitch;

  OSLO_FUNCTION explicit operator bool() const { return data != nullptr; }

  // Null if the view is absent.
  template <class T>
  OSLO_FUNCTION T* row(int64_t index) const {
    return data ? static_cast<T*>(data) + index * pitch : nullptr;
  }

  OSLO_FUNCTION int64_t offset(int64_t i, int64_t j, int64_t k) const {
    return i * stride[0] + j * stride[1] + k * stride[2];
  }

  template <class T>
  OSLO_FUNCTION T* at(int64_t i, int64_t j, int64_t k) const {
    return static_cast<T*>(data) + offset(i, j, k);
  }
};

}  // namespace oslo
