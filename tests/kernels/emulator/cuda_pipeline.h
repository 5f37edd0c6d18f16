// Asynchronous copies at their worst: the target turns to NaNs at once, and gets its bytes only when the thread waits.
#pragma once

#include <cuda_runtime.h>

#include <vector>

namespace emulator {

struct Copy {
  uint4* target;
  const uint4* source;
};

inline std::vector<Copy> started[kMostThreads], committed[kMostThreads];

}  // namespace emulator

inline void __pipeline_memcpy_async(void* target, const void* source, size_t bytes) {
  emulator::require(bytes == sizeof(uint4) && emulator::is_shared(target, bytes));
  *static_cast<uint4*>(target) = {~0u, ~0u, ~0u, ~0u};
  emulator::started[threadIdx.x].push_back({static_cast<uint4*>(target), static_cast<const uint4*>(source)});
}

inline void __pipeline_commit() {
  auto &started = emulator::started[threadIdx.x], &committed = emulator::committed[threadIdx.x];
  committed.insert(committed.end(), started.begin(), started.end());
  started.clear();
}

inline void __pipeline_wait_prior(size_t pending) {
  emulator::require(pending == 0);
  for (const emulator::Copy& copy : emulator::committed[threadIdx.x]) *copy.target = *copy.source;
  emulator::committed[threadIdx.x].clear();
}
