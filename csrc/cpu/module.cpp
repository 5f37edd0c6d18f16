// The Python module of one CPU build.
#include <pybind11/stl.h>

#include "../common/binding.h"
#include "../common/pages.h"
#include "products.h"
#include "recurrent/recurrent.h"

namespace oslo::decode {
void bind(py::module_& m);  // in decode/binding.cpp
}
namespace oslo::sampling {
void bind(py::module_& m);  // in sampling/binding.cpp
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
  m.def("delta_rule_forward", oslo::recurrent::delta_rule_forward, oslo::WithoutGil());
  m.def("delta_rule_backward", oslo::recurrent::delta_rule_backward, oslo::WithoutGil());
  m.def("selective_scan_forward", oslo::recurrent::selective_scan_forward, oslo::WithoutGil());
  m.def("selective_scan_backward", oslo::recurrent::selective_scan_backward, oslo::WithoutGil());
  m.def("gated_norm_forward", oslo::recurrent::gated_norm_forward, oslo::WithoutGil());
  m.def("gated_norm_backward", oslo::recurrent::gated_norm_backward, oslo::WithoutGil());
  oslo::decode::bind(m);
  oslo::sampling::bind(m);
  m.attr("is_cuda") = false;
#ifdef _OPENMP
  m.attr("is_threaded") = true;
#else
  m.attr("is_threaded") = false;
#endif
}
