#include "linear.h"

#include "../matvec.h"
#include "dot.h"

namespace oslo::decode {
namespace {

// Threads divide outputs by cache lines, which are also whole panels. Many rows take several int8 panels at a time.
int64_t unit_of(const Linear& layer, const Input& input) {
  return layer.int8 && input.rows.count > 1 ? std::max<int64_t>(kTileCols, kFloatsInLine) : kFloatsInLine;
}

bool is_by_columns(const Linear& layer) { return !layer.int8 && layer.weight.stride[3] > 1; }

// Beyond this many rows it pays to transpose a weight that is stored by columns. Only there do a row's bits change.
constexpr int64_t kMostRowsByColumns = 64;

bool has_partial_sums(const Linear& layer, const Input& input) {
  return is_by_columns(layer) && input.rows.count <= kMostRowsByColumns;
}

// The form in which a layer takes its input. The first two index `Product::converted`.
enum Form { kAsBFloat16, kAsInt16, kAsFloats };

Form form_for(const Linear& layer, const Input& input) {
  if (layer.int8) return kAsInt16;
  const bool takes_pairs = kPerWord<BFloat16> == 2 && layer.weight.dtype == Dtype::kBFloat16;
  return takes_pairs && !has_partial_sums(layer, input) ? kAsBFloat16 : kAsFloats;
}

// The memory of one converted row, counted in floats.
int64_t pitch_in(Form form, Rows x) {
  return form == kAsInt16 ? ceil_div(x.width, kGroup) * sizeof(Int16Group) / sizeof(float)
                          : round_up(x.width, 2 * kFloatsInLine) / 2;
}

void convert_rows(Form form, Rows x, std::pair<int64_t, int64_t> rows, float* converted) {
  for (auto [row, end] = rows; row < end; ++row) {
    float* target = converted + row * pitch_in(form, x);
    if (form == kAsInt16) quantize_input(x[row], x.width, reinterpret_cast<Int16Group*>(target));
    else convert(x[row], x.width, reinterpret_cast<BFloat16*>(target));
  }
}

// Calls body(form, its size in floats) for each conversion that is worth dividing among the threads, and a wait.
template <class Body>
void for_shared_conversions(const Worker& worker, const Product& product, Body body) {
  constexpr int64_t kFewestRows[] = {64, 8};  // by form
  const Rows x = product.input->rows;
  for (const Form form : {kAsBFloat16, kAsInt16}) {
    const auto takes_it = [&](const Linear& layer) { return form_for(layer, *product.input) == form; };
    const bool is_worth_it = worker.threads() > 1 && x.count >= kFewestRows[form];
    if (is_worth_it && std::any_of(product.layers, product.layers + product.count, takes_it))
      body(form, round_up(x.count * pitch_in(form, x), kFloatsInLine));
  }
}

// Unless the threads have converted the input together, each does so when it first needs it.
const float* converted_input(Worker& worker, Product& product, Form form) {
  const Rows x = product.input->rows;
  if (form == kAsFloats) return x.data;
  float*& converted = product.converted[form];
  if (!converted) {
    converted = worker.own<float>(x.count * pitch_in(form, x));
    convert_rows(form, x, {0, x.count}, converted);
  }
  return converted;
}

template <class T>
Operand<T> operand(const View& view) {
  const bool is_transposed = view.stride[3] > 1;
  return {view.row<T>(0), view.rows, view.cols, is_transposed ? view.stride[3] : view.pitch, is_transposed};
}

// Some lines of a weight that is stored by columns, stored by rows.
template <class T>
View transposed_lines(Worker& worker, const View& weight, int64_t first, int64_t count) {
  const int64_t pitch = padded(words_in<T>(weight.cols));
  Word* lines = worker.own<Word>(round_up(count, kLanes) * pitch);
  pack<false>(operand<T>(weight).part(first, count, 0, weight.cols), lines, pitch, 0);
  const Dtype dtype = kPerWord<T> == 2 ? Dtype::kBFloat16 : Dtype::kFloat32;
  return {lines, dtype, {}, {}, count, weight.cols, pitch * kPerWord<T>};
}

void multiply_weight(Worker& worker, const Linear& layer, Product& product, int64_t begin, int64_t end, Rows out) {
  const Rows x = product.input->rows;
  const Form form = form_for(layer, *product.input);
  const float* converted = converted_input(worker, product, form);
  if (layer.int8) return layer.int8->multiply(reinterpret_cast<const Int16Group*>(converted), begin, end, out);

  const auto multiply_part = [&](const View& weight, int64_t first, int64_t last, Rows part) {
    if constexpr (kPerWord<BFloat16> == 2) {
      const auto* pairs = reinterpret_cast<const BFloat16*>(converted);
      if (form == kAsBFloat16)
        return multiply_by_rows<BFloat16>(weight, pairs, 2 * pitch_in(form, x), first, last, part);
    }
    multiply_floats(weight, x, first, last, part);
  };
  if (!is_by_columns(layer)) return multiply_part(layer.weight, begin, end, out);
  for (int64_t first = begin; first < end; first += 2 * kPanelLines) {
    const int64_t count = std::min(2 * kPanelLines, end - first);
    const size_t mark = worker.mark();
    with_type(layer.weight, [&](auto type) {
      const View lines = transposed_lines<decltype(type)>(worker, layer.weight, first, count);
      multiply_part(lines, 0, count, out.columns(first, count));
    });
    worker.release(mark);
  }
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

// Calls body(layer, its product, its output on this rank) for each layer of each product.
template <class Body>
void for_layers(Product* products, size_t count, Body body) {
  for (Product* product = products; product != products + count; ++product) {
    int64_t column = 0;
    for (const Linear* layer = product->layers; layer != product->layers + product->count; ++layer) {
      body(*layer, *product, product->out.columns(column + layer->first_output, layer->weight.rows));
      column += layer->outputs();
    }
  }
}

// Gives the products their outputs, end to end in shared memory, and does the work that all threads must have finished
// before any computes an output: the conversion of many rows, and the partial sums of weights that lie by columns.
// Returns how far apart an output and each thread's partial sums of it lie.
int64_t prepare(Worker& worker, Product* products, size_t count) {
  int64_t floats = 0, converted_floats = 0;
  bool any_partial_sums = false;
  for (Product* product = products; product != products + count; ++product) {
    int64_t width = 0;
    for (const Linear* layer = product->layers; layer != product->layers + product->count; ++layer) {
      width += layer->outputs();
      any_partial_sums |= has_partial_sums(*layer, *product->input);
    }
    product->out = {nullptr, product->input->rows.count, width, round_up(width, kFloatsInLine)};
    floats += product->out.count * product->out.pitch;
    for_shared_conversions(worker, *product, [&](Form, int64_t size) { converted_floats += size; });
  }

  float* converted = worker.shared(converted_floats + floats * (any_partial_sums ? 1 + worker.threads() : 1));
  float* memory = converted + converted_floats;
  for (Product* product = products; product != products + count; ++product) {
    product->out.data = std::exchange(memory, memory + product->out.count * product->out.pitch);
    std::fill_n(product->converted, std::size(product->converted), nullptr);
    for_shared_conversions(worker, *product, [&](Form form, int64_t size) {
      product->converted[form] = std::exchange(converted, converted + size);
      convert_rows(form, product->input->rows, worker.part_of(product->out.count), product->converted[form]);
    });
  }
  for_layers(products, any_partial_sums ? count : 0, [&](const Linear& layer, Product& product, Rows out) {
    if (!has_partial_sums(layer, *product.input)) return;
    out.data += (1 + worker.index()) * floats;
    multiply_by_columns(worker, layer.weight, product.input->rows, out);
  });
  if (any_partial_sums || converted_floats) worker.wait();
  return floats;
}

}  // namespace

void multiply_floats(const View& weight, Rows x, int64_t begin, int64_t end, Rows out) {
  with_type(weight, [&](auto type) { multiply_by_rows<decltype(type)>(weight, x.data, x.pitch, begin, end, out); });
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
  const int64_t sums_gap = prepare(worker, products, count);
  const auto compute = [&](const Linear& layer, Product& product, Rows out, int64_t begin, int64_t end) {
    const bool adds_sums = has_partial_sums(layer, *product.input);
    if (!adds_sums) multiply_weight(worker, layer, product, begin, end, out);
    for (int64_t row = 0; (adds_sums || layer.bias) && row < out.count; ++row) {
      for_vectors(end - begin, [&](int64_t i, int n) OSLO_INLINE {
        Vec total = adds_sums ? Vec{} : load(out[row] + begin + i, n);
        for (int thread = 0; adds_sums && thread < worker.threads(); ++thread)
          total += load(out[row] + (1 + thread) * sums_gap + begin + i, n);
        store(out[row] + begin + i, n, layer.bias ? total + load_parameter(layer.bias, begin + i, n) : total);
      });
    }
    for (const LowRank& update : layer.updates) add_update(worker, update, *product.input, begin, end, out);
  };

  int64_t units = 0;
  for_layers(products, count, [&](const Linear& layer, Product& product, Rows) {
    units += ceil_div(layer.weight.rows, unit_of(layer, *product.input));
  });
  worker.divide(units, [&](int64_t first, int64_t last) {
    int64_t first_of_layer = 0;
    for_layers(products, count, [&](const Linear& layer, Product& product, Rows out) {
      const int64_t unit = unit_of(layer, *product.input);
      const int64_t begin = std::max<int64_t>(first - first_of_layer, 0) * unit;
      const int64_t end = std::min((last - first_of_layer) * unit, layer.weight.rows);
      first_of_layer += ceil_div(layer.weight.rows, unit);
      if (begin < end) compute(layer, product, out, begin, end);
    });
  });
}

}  // namespace oslo::decode
