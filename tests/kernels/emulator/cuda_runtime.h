// Enough of CUDA to run csrc/cuda on a CPU. Blocks run one after another, and a block's threads are fibers, each of
// which runs until it has to wait at a barrier or a shuffle. They take turns forwards in one block and backwards in the
// next, so that a missing barrier gives a wrong result.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#define __global__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

// The build traps on a misaligned access, as a GPU does.
struct __attribute__((aligned(16), may_alias)) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 64 << 10;

struct Barrier {
  unsigned waiting, round;
};

struct Fiber {
  jmp_buf resume;
  std::unique_ptr<char[]> stack;
  bool is_done;
  unsigned shuffles;
};

inline Fiber fibers[kMostThreads];
inline jmp_buf scheduler;
inline std::function<void()> kernel;
inline Barrier block_barrier, warp_barriers[kMostThreads / kWarp];
inline bool has_moved, has_faulted;
inline std::vector<uint4> shared;  // what the launch has asked for. Each block finds NaNs there

inline void require(bool holds) { has_faulted |= !holds; }

inline bool is_shared(const void* address, size_t bytes) {
  const char *first = static_cast<const char*>(address), *begin = reinterpret_cast<const char*>(shared.data());
  return begin <= first && first + bytes <= begin + shared.size() * sizeof(uint4);
}

// Unlike swapcontext, these jumps make no system call.
inline void yield() {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

inline void wait(Barrier& barrier, unsigned threads) {
  has_moved = true;
  const unsigned round = barrier.round;
  if (++barrier.waiting == threads) barrier = {0, round + 1};
  while (barrier.round == round) yield();
}

// Waits for the whole warp, and returns each lane's value.
template <class T>
const T* exchange(const T& value) {
  static T exchanged[2][kMostThreads];
  T* values = exchanged[fibers[threadIdx.x].shuffles++ % 2];
  values[threadIdx.x] = value;
  wait(warp_barriers[threadIdx.x / kWarp], kWarp);
  return values + threadIdx.x / kWarp * kWarp;
}

inline void serve() {
  for (;;) {
    kernel();
    fibers[threadIdx.x].is_done = has_moved = true;
    yield();
  }
}

__attribute__((noinline)) inline void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.stack) _longjmp(fiber.resume, 1);
  fiber.stack.reset(new char[kStackBytes]);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {fiber.stack.get(), 0, kStackBytes};
  makecontext(&start, serve, 0);
  setcontext(&start);
}

// False if some threads wait for others that will never come.
inline bool run_block(bool backwards) {
  block_barrier = {};
  shared.assign(shared.size(), {~0u, ~0u, ~0u, ~0u});
  for (Barrier& barrier : warp_barriers) barrier = {};
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].is_done = fibers[thread].shuffles = 0;
  for (unsigned running = blockDim.x; running;) {
    // A warp goes as far as it can before the next one starts.
    bool any_moved = false;
    for (unsigned first = 0; first < blockDim.x; first += kWarp) {
      do {
        has_moved = false;
        for (unsigned turn = first; turn < std::min(first + kWarp, blockDim.x); ++turn) {
          Fiber& fiber = fibers[threadIdx.x = backwards ? blockDim.x - 1 - turn : turn];
          if (fiber.is_done) continue;
          resume(fiber);
          running -= fiber.is_done;
        }
        any_moved |= has_moved;
      } while (has_moved);
    }
    if (!any_moved) {
      for (Fiber& fiber : fibers) fiber.stack.reset();
      return false;
    }
  }
  return true;
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier, blockDim.x); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  return emulator::exchange(value)[threadIdx.x % emulator::kWarp ^ distance];
}

// glibc has a function of this name.
#define __expf(x) std::exp(float(x))
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchTimeout, cudaErrorIllegalAddress };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrMaxSharedMemoryPerBlockOptin };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorIllegalAddress) return "illegal address";
  return error == cudaErrorInvalidConfiguration ? "invalid configuration" : "threads wait at different barriers";
}

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

// An H100's. A test may give it the shared memory of another GPU.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const char* kilobytes = std::getenv("OSLO_EMULATED_SHARED_KB");
  *value = attribute == cudaDevAttrMultiProcessorCount ? 132 : (kilobytes ? std::atoi(kilobytes) : 227) << 10;
  return cudaSuccess;
}

namespace emulator {

constexpr size_t kSharedUnasked = 48 << 10;
inline std::map<const void*, size_t> shared_asked;  // by kernel

inline cudaError_t run_grid(const cudaLaunchConfig_t& config, std::function<void()> body) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (!gridDim.x || gridDim.x >= 1u << 31 || !gridDim.y || gridDim.y > 65535 || gridDim.z != 1 || !blockDim.x ||
      blockDim.x > kMostThreads || blockDim.y != 1 || blockDim.z != 1)
    return cudaErrorInvalidConfiguration;
  kernel = body;
  shared = std::vector<uint4>((config.dynamicSmemBytes + sizeof(uint4) - 1) / sizeof(uint4));
  has_faulted = false;
  for (blockIdx.y = 0; blockIdx.y < gridDim.y; ++blockIdx.y) {
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x)
      if (!run_block(blockIdx.x % 2)) return cudaErrorLaunchTimeout;
  }
  return has_faulted ? cudaErrorIllegalAddress : cudaSuccess;
}

}  // namespace emulator

template <class... Parameters>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Parameters...), cudaFuncAttribute, int bytes) {
  int limit;
  cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
  if (bytes > limit) return cudaErrorInvalidConfiguration;
  emulator::shared_asked[reinterpret_cast<const void*>(kernel)] = bytes;
  return cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  const size_t bytes = config->dynamicSmemBytes;
  if (bytes > emulator::kSharedUnasked && bytes > emulator::shared_asked[reinterpret_cast<const void*>(kernel)])
    return cudaErrorInvalidConfiguration;
  return emulator::run_grid(*config, [=] { kernel(arguments...); });
}
