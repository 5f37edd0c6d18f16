// The step checks its own arguments, since that would take Python longer than the step takes.
#pragma once

#include <stdexcept>

#include "../products.h"
#include "step.h"

namespace oslo::decode {

inline void expect(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("The decoding step cannot take ") + what + ".");
}

inline bool is_floating(const View& view) {
  return view && (view.dtype == Dtype::kFloat32 || view.dtype == Dtype::kBFloat16);
}

inline bool is_floating_rows(const View& view) { return is_floating(view) && has_plain_rows(view); }
inline bool broadcasts(int64_t size, int64_t to) { return size == 1 || size == to; }

inline bool is_matrix(const View& view, int64_t rows, int64_t cols) {
  return view && has_plain_rows(view) && view.rows == rows && view.cols == cols;
}

inline bool is_absent_or_vector(const View& view, int64_t size) {
  return !view ||
         (is_floating_rows(view) && view.rows * view.cols == size && (view.rows == 1 || view.pitch == view.cols));
}

}  // namespace oslo::decode
