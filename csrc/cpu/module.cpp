// The Python module of one CPU build.
#include <pybind11/stl.h>

#include "../common/binding.h"
#include "decode.h"
#include "products.h"

PYBIND11_MODULE(OSLO_MODULE, m) {
  oslo::bind_kernels(m);
  m.def("matmul", oslo::matmul, oslo::WithoutGil());
  m.def("matvec", oslo::matvec, oslo::WithoutGil());
  m.def("attention_forward", oslo::attention_forward, oslo::WithoutGil());
  m.def("attention_backward", oslo::attention_backward, oslo::WithoutGil());
  m.def("paged_attention", oslo::paged_attention, oslo::WithoutGil());
  using oslo::BlockStep, oslo::View;
  py::class_<BlockStep>(m, "BlockStep", py::module_local())
      .def(py::init([](std::tuple<int, bool, bool, bool, bool, bool, int> fields, View x,
                       std::vector<BlockStep::Layer> layers, View cos, View sin, int64_t head_width) {
        const auto shape = std::apply([](auto... field) { return BlockStep::Shape{field...}; }, fields);
        return BlockStep(shape, x, std::move(layers), cos, sin, head_width);
      }))
      .def("heads", &BlockStep::heads)
      .def("project", &BlockStep::project, oslo::WithoutGil())
      .def("finish_after_attention", &BlockStep::finish_after_attention, oslo::WithoutGil())
      .def("finish", &BlockStep::finish, oslo::WithoutGil());
  m.attr("is_cuda") = false;
#ifdef _OPENMP
  m.attr("is_threaded") = true;
#else
  m.attr("is_threaded") = false;
#endif
}
