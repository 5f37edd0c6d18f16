// The Python module of one CPU build.
#include <pybind11/stl.h>

#include "../common/binding.h"
#include "products.h"

namespace oslo::decode {
void bind(py::module_& m);  // in decode/binding.cpp
}

PYBIND11_MODULE(OSLO_MODULE, m) {
  oslo::bind_kernels(m);
  m.def("matmul", oslo::matmul, oslo::WithoutGil());
  m.def("matvec", oslo::matvec, oslo::WithoutGil());
  m.def("grouped_matmul", oslo::grouped_matmul, oslo::WithoutGil());
  m.def("grouped_outer", oslo::grouped_outer, oslo::WithoutGil());
  m.def("widen_four_bits", oslo::widen_four_bits, oslo::WithoutGil());
  m.def("attention_forward", oslo::attention_forward, oslo::WithoutGil());
  m.def("attention_backward", oslo::attention_backward, oslo::WithoutGil());
  m.def("paged_attention", oslo::paged_attention, oslo::WithoutGil());
  oslo::decode::bind(m);
  m.attr("is_cuda") = false;
#ifdef _OPENMP
  m.attr("is_threaded") = true;
#else
  m.attr("is_threaded") = false;
#endif
}
