// The Python module of the CUDA kernels.
#include "../common/binding.h"
#include "launch.h"

PYBIND11_MODULE(OSLO_MODULE, m) {
  oslo::bind_kernels(m);
  m.def("set_target", [](int device, uintptr_t stream) {
    oslo::target = {device, reinterpret_cast<cudaStream_t>(stream)};
  });
  m.attr("is_cuda") = true;
}
