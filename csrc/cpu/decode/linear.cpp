#include "linear.h"

#include "../matvec.h"
#include "dot.h"

namespace oslo::decode {
namespace {

constexpr int64_t kUnit = 16;  // threads divide outputs by cache lines, which are also whole int8 panels

bool is_by_columns(const Linear& layer) { return !layer.int8 && layer.weight.stride[3] > 1; }

template <class T>
Operand<T> operand(const View& view) {
  const bool is_transposed = view.stride[3] > 1;
  return {view.row<T>(0), view.rows, view.cols, is_transposed ? view.stride[3] : view.pitch, is_transposed};
}

void multiply_weight(Worker& worker, const Linear& layer, Input& input, int64_t begin, int64_t end, Rows out) {
  if (layer.int8) return layer.int8->multiply(input.in_int16(worker), begin, end, out);
  if constexpr (kPerWord<BFloat16> == 2) {
    if (layer.weight.dtype == Dtype::kBFloat16)
      return multiply_by_rows<BFloat16>(layer.weight, input.in_bfloat16(worker), input.rows.pitch, begin, end, out);
  }
  multiply_floats(layer.weight, input.rows, begin, end, out);
}

// A weight that is stored by columns is divided by its inputs, so that each thread still reads one stretch of memory.
void multiply_by_columns(Worker& worker, const View& weight, Rows x, Rows partial_sums) {
  for (int64_t row = 0; row < x.count; ++row) std::fill_n(partial_sums[row], partial_sums.width, 0.f);
  const auto part = worker.part_of(weight.cols);
  with_type(weight, [&](auto type) {
    const auto matrix = operand<decltype(type)>(weight).part(0, weight.rows, part.first, part.second - part.first);
    add_matvec(matrix, x.data + part.first, partial_sums.data, x.count, x.pitch, partial_sums.pitch);
  });
}

bool applies(const LowRank& update, const Input& input, int64_t row) {
  return update.adapter < 0 || (input.adapters && input.adapters[row] == update.adapter);
}

// Calls body(first, count) for each run of rows that the update applies to.
template <class Body>
void for_adapted_rows(const LowRank& update, const Input& input, Body body) {
  for (int64_t first = 0, last; first < input.rows.count; first = last + 1) {
    for (last = first; last < input.rows.count && applies(update, input, last);) ++last;
    if (last > first) body(first, last - first);
  }
}

void add_update(Worker& worker, const LowRank& update, Input& input, int64_t begin, int64_t end, Rows out) {
  for_adapted_rows(update, input, [&](int64_t first, int64_t count) {
    const Rows low = input.reduced_by(worker, update).rows(first, count);
    const size_t mark = worker.mark();
    const Rows high = worker.own_rows(count, out.width);
    multiply_floats(update.b, low, begin, end, high);
    for (int64_t row = 0; row < count; ++row) {
      for_vectors(end - begin, [&](int64_t i, int n) OSLO_INLINE {
        add_to(out[first + row], begin + i, n, load(high[row] + begin + i, n) * update.scale);
      });
    }
    worker.release(mark);
  });
}

// Calls body(layer, its input, its output) for each layer of each product.
template <class Body>
void for_layers(Product* products, size_t count, Body body) {
  for (const Product* product = products; product != products + count; ++product) {
    int64_t column = 0;
    for (const Linear* layer = product->layers; layer != product->layers + product->count; ++layer) {
      body(*layer, *product->input, product->out.columns(column, layer->outputs()));
      column += layer->outputs();
    }
  }
}

}  // namespace

void multiply_floats(const View& weight, Rows x, int64_t begin, int64_t end, Rows out) {
  with_type(weight, [&](auto type) { multiply_by_rows<decltype(type)>(weight, x.data, x.pitch, begin, end, out); });
}

const BFloat16* Input::in_bfloat16(Worker& worker) {
  if (bfloat16_) return bfloat16_;
  bfloat16_ = worker.own<BFloat16>(rows.count * rows.pitch);
  for (int64_t row = 0; row < rows.count; ++row) convert(rows[row], rows.width, bfloat16_ + row * rows.pitch);
  return bfloat16_;
}

const Int16Group* Input::in_int16(Worker& worker) {
  if (int16_) return int16_;
  const int64_t groups = ceil_div(rows.width, kGroup);
  int16_ = worker.own<Int16Group>(rows.count * groups);
  for (int64_t row = 0; row < rows.count; ++row) quantize_input(rows[row], rows.width, int16_ + row * groups);
  return int16_;
}

Rows Input::reduced_by(Worker& worker, const LowRank& update) {
  for (const auto& [known, low] : reduced_)
    if (known == &update) return low;
  const Rows low = worker.own_rows(rows.count, update.a.rows);
  for_adapted_rows(update, *this, [&](int64_t first, int64_t count) {
    multiply_floats(update.a, rows.rows(first, count), 0, low.width, low.rows(first, count));
  });
  return reduced_.emplace_back(&update, low).second;
}

void multiply(Worker& worker, Product* products, size_t count) {
  // The outputs lie end to end. If a weight is stored by columns, a copy of them for each thread's sums follows.
  int64_t floats = 0, units = 0;
  bool has_partial_sums = false;
  for (Product* product = products; product != products + count; ++product) {
    int64_t width = 0;
    for (const Linear* layer = product->layers; layer != product->layers + product->count; ++layer) {
      width += layer->outputs();
      units += ceil_div(layer->outputs(), kUnit);
      has_partial_sums |= is_by_columns(*layer);
    }
    product->out = {nullptr, product->input->rows.count, width, round_up(width, kFloatsInLine)};
    floats += product->out.count * product->out.pitch;
  }
  float* memory = worker.shared(floats * (has_partial_sums ? 1 + worker.threads() : 1));
  for (Product* product = products; product != products + count; ++product) {
    product->out.data = memory;
    memory += product->out.count * product->out.pitch;
  }
  const auto sums_of = [&](int thread, Rows out) {
    out.data += (1 + thread) * floats;
    return out;
  };
  if (has_partial_sums) {
    for_layers(products, count, [&](const Linear& layer, Input& input, Rows out) {
      if (is_by_columns(layer)) multiply_by_columns(worker, layer.weight, input.rows, sums_of(worker.index(), out));
    });
    worker.wait();
  }

  const auto compute = [&](const Linear& layer, Input& input, Rows out, int64_t begin, int64_t end) {
    const bool adds_sums = is_by_columns(layer);
    if (!adds_sums) multiply_weight(worker, layer, input, begin, end, out);
    for (int64_t row = 0; (adds_sums || layer.bias) && row < out.count; ++row) {
      for_vectors(end - begin, [&](int64_t i, int n) OSLO_INLINE {
        Vec total = adds_sums ? Vec{} : load(out[row] + begin + i, n);
        for (int thread = 0; adds_sums && thread < worker.threads(); ++thread)
          total += load(sums_of(thread, out)[row] + begin + i, n);
        store(out[row] + begin + i, n, layer.bias ? total + load_parameter(layer.bias, begin + i, n) : total);
      });
    }
    for (const LowRank& update : layer.updates) add_update(worker, update, input, begin, end, out);
  };
  worker.divide(units, [&](int64_t first, int64_t last) {
    int64_t first_of_layer = 0;
    for_layers(products, count, [&](const Linear& layer, Input& input, Rows out) {
      const int64_t begin = std::max<int64_t>(first - first_of_layer, 0) * kUnit;
      const int64_t end = std::min((last - first_of_layer) * kUnit, layer.outputs());
      first_of_layer += ceil_div(layer.outputs(), kUnit);
      if (begin < end) compute(layer, input, out, begin, end);
    });
  });
}

}  // namespace oslo::decode
