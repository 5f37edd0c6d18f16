// Binds the kernels for Python. Tensors are read through their Python attributes, so nothing here links libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>

#include "divergence.h"
#include "kernels.h"

namespace py = pybind11;

template <>
struct py::detail::type_caster<oslo::View> {
  PYBIND11_TYPE_CASTER(oslo::View, const_name("torch.Tensor | None"));

  bool load(handle tensor, bool) {
    value = {nullptr, {}, {1, 1, 1, 1}, {}, 0, 0, 0};
    if (tensor.is_none()) return true;
    static const handle data_ptr = name_of("data_ptr"), dtype = name_of("dtype"), shape = name_of("shape"),
                        stride = name_of("stride");
    value.data = PyLong_AsVoidPtr(tensor.attr(data_ptr)().ptr());
    value.dtype = code_of(tensor.attr(dtype));

    const tuple sizes = tensor.attr(shape), strides = tensor.attr(stride)();
    const int dims = int(sizes.size());
    for (int dim = 0; dim < dims; ++dim) {
      const int slot = std::max(dim + 4 - dims, 0);
      const int64_t size = sizes[dim].cast<int64_t>();
      value.size[slot] *= size;
      // The stride of a dimension of one element is arbitrary. It stays zero, so that the dimension broadcasts.
      if (size == 1) continue;
      value.stride[slot] = strides[dim].cast<int64_t>();
      if (slot < 3) value.pitch = value.stride[slot];
    }
    value.rows = value.size[0] * value.size[1] * value.size[2];
    value.cols = value.size[3];
    return true;
  }

 private:
  static handle name_of(const char* text) { return PyUnicode_InternFromString(text); }

  static oslo::Dtype code_of(handle dtype) {
    constexpr const char* kNames[] = {"float32", "bfloat16", "float16", "int64", "bool", "uint8"};  // as in Dtype
    static handle known[std::size(kNames)];
    for (size_t code = 0; code < std::size(kNames); ++code) {
      if (!known[code]) known[code] = object(module_::import("torch").attr(kNames[code])).release();
      if (dtype.is(known[code])) return oslo::Dtype(code);
    }
    throw type_error("No kernel takes " + std::string(str(dtype)));
  }
};

namespace oslo {

using WithoutGil = py::call_guard<py::gil_scoped_release>;

inline void bind_kernels(py::module_& m) {
  m.def("norm_forward", norm_forward, WithoutGil());
  m.def("norm_backward", norm_backward, WithoutGil());
  m.def("activation_forward", activation_forward, WithoutGil());
  m.def("activation_backward", activation_backward, WithoutGil());
  m.def("dropout_forward", dropout_forward, WithoutGil());
  m.def("dropout_backward", dropout_backward, WithoutGil());
  m.def("rotary", rotary, WithoutGil());
  m.def("softmax_forward", softmax_forward, WithoutGil());
  m.def("softmax_backward", softmax_backward, WithoutGil());
  m.def("cross_entropy_stats", cross_entropy_stats, WithoutGil());
  m.def("cross_entropy_gradient", cross_entropy_gradient, WithoutGil());
  m.def("divergence_sums", divergence_sums, WithoutGil());
  m.def("divergence_gradient", divergence_gradient, WithoutGil());
  m.def("spread_rows", spread_rows, WithoutGil());
  m.def("combine_rows", combine_rows, WithoutGil());
  m.def("causal_conv_forward", causal_conv_forward, WithoutGil());
  m.def("causal_conv_backward", causal_conv_backward, WithoutGil());
  m.def("ngram_block", ngram_block, WithoutGil());
}

}  // namespace oslo
