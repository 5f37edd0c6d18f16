// The Python module of the CUDA kernels.
#include "../common/binding.h"
#include "paged_plan.h"

PYBIND11_MODULE(OSLO_MODULE, m) {
  oslo::bind_kernels(m);
  m.def("paged_attention", oslo::paged_attention, oslo::WithoutGil());
  m.def("paged_attention_splits", oslo::paged_attention_splits);
  m.def("set_target", [](int device, uintptr_t stream) {
    oslo::target = {device, reinterpret_cast<cudaStream_t>(stream)};
  });
  m.attr("is_cuda") = true;
}
