// Linear layers, experts and embeddings over int8 weights, as kernels of their own. A row gets the step's sums.
#include <stdexcept>

#include "../matvec.h"
#include "../products.h"
#include "linear.h"

namespace oslo::decode {
namespace {

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(std::string("These int8 weights cannot take ") + what + ".");
}

bool has_floating_rows(const View& view) {
  return view && (view.dtype == Dtype::kFloat32 || view.dtype == Dtype::kBFloat16) && has_plain_rows(view);
}

bool is_index_list(const View& view, int64_t size) {
  return view && view.dtype == Dtype::kInt64 && view.rows == 1 && view.cols == size && has_plain_rows(view);
}

// Some outputs of one matrix, for some rows.
struct Piece {
  const Int8Matrix* matrix;
  int64_t first_row, rows, begin, end;
  int64_t column, bias_offset;  // where the matrix's first output is, in `out` and in the bias
};

std::vector<Piece> pieces_of(const View& x, const std::vector<const Int8Matrix*>& matrices, const View& bias,
                             const View& ends, const View& out) {
  constexpr int64_t kMostRows = 40 * kTileRows;
  std::vector<Piece> pieces;
  int64_t first_row = 0, column = 0;
  for (size_t index = 0; index < matrices.size(); ++index) {
    const Int8Matrix* matrix = matrices[index];
    const int64_t last_row = ends ? ends.row<int64_t>(0)[index] : x.rows;
    require(matrix && matrix->cols() == x.cols, "an input of this width");
    require(first_row <= last_row && last_row <= x.rows, "these groups");
    require(!ends || matrix->rows() == out.cols, "this output");
    const int64_t bias_offset = column + (ends ? index * bias.pitch : 0);
    for (int64_t row = first_row; row < last_row; row += kMostRows) {
      for (int64_t begin = 0; begin < matrix->rows(); begin += kTileCols) {
        const int64_t end = std::min(begin + kTileCols, matrix->rows());
        pieces.push_back({matrix, row, std::min(kMostRows, last_row - row), begin, end, column, bias_offset});
      }
    }
    if (ends) first_row = last_row;
    else column += matrix->rows();
  }
  require(ends ? first_row == x.rows : column == out.cols, "this output");
  return pieces;
}

template <class T>
void compute(Worker& worker, const Piece& piece, const Int16Group* x, const View& bias, const View& out) {
  const size_t mark = worker.mark();
  const Rows sums = worker.own_rows(piece.rows, piece.end - piece.begin);
  piece.matrix->multiply(x + piece.first_row * piece.matrix->groups(), piece.begin, piece.end,
                         sums.columns(-piece.begin, piece.end));
  for (int64_t row = 0; row < piece.rows; ++row) {
    T* target = out.row<T>(piece.first_row + row) + piece.column + piece.begin;
    for_vectors(sums.width, [&](int64_t i, int n) OSLO_INLINE {
      const Vec total = load(sums[row] + i, n);
      store(target + i, n, bias ? total + load_parameter(bias, piece.bias_offset + piece.begin + i, n) : total);
    });
  }
  worker.release(mark);
}

}  // namespace

void int8_matmul(View x, const std::vector<const Int8Matrix*>& matrices, View bias, View ends, View out) {
  require(has_floating_rows(x) && has_floating_rows(out) && x.rows == out.rows, "these tensors");
  require(!ends || is_index_list(ends, matrices.size()), "these groups");
  require(!bias || (has_floating_rows(bias) && bias.cols == out.cols && bias.rows == (ends ? ends.cols : 1)),
          "this bias");
  const std::vector<Piece> pieces = pieces_of(x, matrices, bias, ends, out);
  const int64_t groups = ceil_div(x.cols, kGroup);
  Worker::run(threads_for(pieces.size(), x.rows * x.cols * out.cols) > 1, [&](Worker& worker) {
    float* memory = worker.shared(x.rows * groups * sizeof(Int16Group) / sizeof(float));
    auto* quantized = reinterpret_cast<Int16Group*>(memory);
    with_type(x, [&](auto type) {
      for (auto [row, end] = worker.part_of(x.rows); row < end; ++row)
        quantize_input(x.row<decltype(type)>(row), x.cols, quantized + row * groups);
    });
    worker.wait();
    worker.divide(pieces.size(), [&](int64_t first, int64_t last) {
      for (int64_t index = first; index < last; ++index)
        with_type(out, [&](auto type) { compute<decltype(type)>(worker, pieces[index], quantized, bias, out); });
    });
  });
}

void int8_rows(View ids, const Int8Matrix& matrix, View out) {
  require(has_floating_rows(out) && out.cols == matrix.cols() && is_index_list(ids, out.rows), "these tensors");
  const int64_t* rows = ids.row<int64_t>(0);
  if (!std::all_of(rows, rows + out.rows, [&](int64_t row) { return 0 <= row && row < matrix.rows(); }))
    throw std::out_of_range("A token's id is outside the embedding table.");
  for_rows(out, [&](int64_t index, int) {
    static thread_local Scratch scratch;
    float* values = scratch.get(matrix.groups() * kGroup);
    matrix.widen_row(rows[index], values);
    with_type(out, [&](auto type) { convert(values, out.cols, out.row<decltype(type)>(index)); });
  });
}

}  // namespace oslo::decode
