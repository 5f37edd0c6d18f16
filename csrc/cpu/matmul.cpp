// Matrix products. Each thread packs the operands of its own parts of the result, so none waits for another.
#include <unistd.h>

#include <atomic>
#include <cmath>

#include "decode/dot.h"
#include "matvec.h"
#include "products.h"

namespace oslo {
namespace {

template <class T>
Operand<T> operand(const View& view) {
  const bool is_transposed = view.stride[3] > 1;
  return {view.row<T>(0), view.rows, view.cols, is_transposed ? view.stride[3] : view.pitch, is_transposed};
}

template <class T>
struct Result {
  View out;
  const float* bias;
  bool adds;

  OSLO_INLINE void put(int64_t row, int64_t col, const float* values, int64_t count) const {
    T* target = out.row<T>(row) + col;
    for_vectors(count, [=, shift = bias ? bias + col : nullptr, adds = adds](int64_t i, int n) OSLO_INLINE {
      Vec v = load(values + i, n);
      if (shift) v += load(shift + i, n);
      store(target + i, n, adds ? v + load(target + i, n) : v);
    });
  }
};

constexpr int64_t kStoredRowsInChunk = 16;

// For a few rows and a `b` that is stored by rows, on the decoding step's kernels. The threads divide its lines.
template <class T>
void multiply_by_lines(Operand<T> a, Operand<T> b, Result<T> result) {
  static thread_local Scratch scratch[2];
  const int64_t rows = a.lines, x_pitch = round_up(a.depth, kPerWord<T> * kLanes), pitch = padded(b.lines);
  Packed<T>* x = scratch[0].get<Packed<T>>(rows * x_pitch);
  for (int64_t row = 0; row < rows; ++row) convert(a.data + row * a.pitch, a.depth, x + row * x_pitch);

  const View weight{const_cast<T*>(b.data), result.out.dtype, {}, {}, b.lines, b.depth, b.pitch};
  const decode::Rows sums{scratch[1].get(rows * pitch), rows, b.lines, pitch};
  const int64_t chunks = ceil_div(b.lines, kStoredRowsInChunk);
  const int runs = threads_for(chunks, b.lines * b.depth);
  in_parallel(runs, [=](int run) {
    const int64_t begin = chunks * run / runs * kStoredRowsInChunk;
    const int64_t end = std::min(chunks * (run + 1) / runs * kStoredRowsInChunk, b.lines);
    decode::multiply_by_rows<T>(weight, x, x_pitch, begin, end, sums);
    for (int64_t row = 0; row < rows; ++row) result.put(row, begin, sums[row] + begin, end - begin);
  });
}

// The same for a transposed `b`. The threads divide the depth, and each has sums of its own.
template <class T>
void multiply_by_depth(Operand<T> a, Operand<T> b, Result<T> result) {
  static thread_local Scratch scratch[2];
  const int64_t rows = a.lines, pitch = padded(round_up(b.lines, 16));
  float* x = scratch[0].get(rows * a.depth);
  for (int64_t row = 0; row < rows; ++row) convert(a.data + row * a.pitch, a.depth, x + row * a.depth);

  const int64_t chunks = ceil_div(b.depth, kStoredRowsInChunk);
  const int runs = threads_for(chunks, b.lines * b.depth);
  float* sums = scratch[1].get(runs * rows * pitch);
  std::fill_n(sums, runs * rows * pitch, 0.f);
  in_parallel(runs, [=](int run) {
    const int64_t begin = chunks * run / runs * kStoredRowsInChunk;
    const int64_t count = chunks * (run + 1) / runs * kStoredRowsInChunk - begin;
    add_matvec(b.part(0, b.lines, begin, count), x + begin, sums + run * rows * pitch, rows, a.depth, pitch);
  });
  for (int64_t row = 0; row < rows; ++row) {
    float* total = sums + row * pitch;
    for (int run = 1; run < runs; ++run) {
      const float* part = total + run * rows * pitch;
      for_vectors(b.lines, [=](int64_t i, int n) OSLO_INLINE { add_to(total, i, n, load(part + i, n)); });
    }
    result.put(row, 0, total, b.lines);
  }
}

// For a few rows, as in decoding. Each thread streams one stretch of the memory of `b`.
template <class T>
void multiply_vectors(Operand<T> a, Operand<T> b, Result<T> result) {
  b.is_transposed ? multiply_by_depth(a, b, result) : multiply_by_lines(a, b, result);
}

constexpr int64_t kBlockWords = 384, kStripRows = 96, kBlockRows = 11 * kStripRows, kFewRows = 3 * kStripRows;

// As many panels of `b` as fill a little over half of the L2 cache, which strips of `a` pass through too.
int64_t panels_in_cache() {
  int64_t bytes = 512 << 10;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), bytes, 2 << 20);
#endif
  return bytes * 9 / 16 / (4 * kBlockWords * kTileCols);
}

// The narrowest tile with so many columns. A LoRA adapter's products are only as wide as its rank.
template <class T>
auto tile_for(int64_t width) {
  if (width <= kLanes) return multiply_tile<T, 1>;
  return width <= 2 * kLanes ? multiply_tile<T, 2> : multiply_tile<T, kTileVectors>;
}

// A block of `b` stays in L2 while strips of `a` pass over it. Each of its panels is packed when the first strip
// reaches it. What will be packed next comes from memory while the tiles are multiplied.
template <class T>
void multiply_block(Operand<T> a, Operand<T> b, Result<T> result, int64_t first_row, int64_t first_col) {
  static thread_local Scratch scratch[3];
  const int64_t steps = std::max<int64_t>(ceil_div(words_in<T>(a.depth), kBlockWords), 1);
  const int64_t step = round_up(ceil_div(a.depth, steps), kLanes * kPerWord<T>);
  const int64_t panels = ceil_div(b.lines, kTileCols), panel_pitch = step / kPerWord<T> * kTileCols;
  const int64_t strip_rows = round_up(ceil_div(a.lines, std::max<int64_t>(a.lines / kStripRows, 1)), kTileRows);
  const bool keeps_panels = strip_rows < a.lines;
  constexpr int64_t kTile = kTileRows * kTileCols;
  // Between steps along the depth the sums stay in fp32, tile after tile.
  float* sums = scratch[0].get(steps > 1 ? ceil_div(a.lines, kTileRows) * panels * kTile : kTile);
  Word* packed = scratch[1].get<Word>((keeps_panels ? panels : 1) * panel_pitch);

  for (int64_t start = 0; start == 0 || start < a.depth; start += std::max<int64_t>(step, 1)) {
    const bool is_last = start + step >= a.depth;
    float* tile = sums;
    for (int64_t strip = 0; strip < a.lines; strip += strip_rows) {
      const Operand<T> source = a.part(strip, strip_rows, start, step);
      const Left left = pack_left(source, scratch[2]);
      const bool is_last_strip = strip + strip_rows >= a.lines;
      for (int64_t col = 0; col < b.lines; col += kTileCols) {
        Word* panel = packed + (keeps_panels ? col / kTileCols * panel_pitch : 0);
        if (strip == 0) pack<true>(b.part(col, kTileCols, start, step), panel, kTileCols, 0);
        NextOperand next;
        if (const int64_t later = b.lines - col - kTileCols; later > 0 && strip == 0) {
          next = NextOperand(b.part(col + kTileCols, kTileCols, start, step));
        } else if (later <= 0 && is_last_strip) {
          next = NextOperand(b.part(0, kTileCols, start + step, step));
        } else if (later <= 0) {
          next = NextOperand(a.part(strip + strip_rows, strip_rows, start, step));
        }

        const int64_t width = std::min<int64_t>(kTileCols, b.lines - col);
        for (int64_t row = 0; row < source.lines; row += kTileRows, tile += steps > 1 ? kTile : 0) {
          const int64_t height = std::min<int64_t>(kTileRows, source.lines - row), out_row = first_row + strip + row;
          for (int64_t i = 0; steps > 1 && i < kTile; i += 16) __builtin_prefetch(tile + i, 1, 2);
          for (int64_t i = 0; is_last && i < height; ++i) {
            const T* target = result.out.template row<T>(out_row + i) + first_col + col;
            for (int64_t j = 0; j < width; j += 64 / sizeof(T)) __builtin_prefetch(target + j, 1, 2);
          }
          tile_for<T>(width)({left.data + row * left.line_step, left.line_step, 1}, panel, words_in<T>(source.depth),
                             tile, kTileCols, start > 0, &next);
          for (int64_t i = 0; is_last && i < height; ++i)
            result.put(out_row + i, first_col + col, tile + i * kTileCols, width);
        }
      }
    }
  }
}

template <class T>
void multiply_matrices(Operand<T> a, Operand<T> b, Result<T> result, bool on_one_thread = false) {
  static const int64_t most_panels = panels_in_cache();
  const int64_t tiles = ceil_div(a.lines, kTileRows), panels = ceil_div(b.lines, kTileCols);
  const int64_t elements = (a.lines + b.lines) * a.depth + a.lines * b.lines;
  const int runs = on_one_thread ? 1 : threads_for(tiles * panels, elements);
  // Packing costs least when a thread's part of the result is square.
  const int64_t square = std::sqrt(double(a.lines) * b.lines / runs) / kTileCols + 1;
  // With few rows, packing `b` is a good part of the work. So that it is done once, the threads divide only its columns.
  const bool has_few_rows = a.lines <= kFewRows && panels >= 4 * runs;
  const int64_t blocks = has_few_rows ? round_up(ceil_div(panels, most_panels), runs)
                                      : ceil_div(panels, std::min(most_panels, square));

  // The result is cut into blocks of columns, laid end to end. Threads take ever shorter stretches of their rows, so
  // that they finish together even if one core is slower. An element's value does not depend on who computes it.
  std::atomic<int64_t> next = 0;
  in_parallel(runs, [&](int) {
    for (int64_t at = next; at < blocks * tiles;) {
      const int64_t block = at / tiles, first = at % tiles;
      const int64_t share = runs == 1 || has_few_rows ? tiles : (blocks * tiles - at) * 2 / (3 * runs);
      const int64_t most = std::clamp(share, kStripRows / kTileRows, kBlockRows / kTileRows);
      const int64_t count = ceil_div(tiles - first, ceil_div(tiles - first, most));
      if (!next.compare_exchange_weak(at, at + count)) continue;
      const int64_t row = first * kTileRows, col = panels * block / blocks * kTileCols;
      const int64_t width = panels * (block + 1) / blocks * kTileCols - col;
      multiply_block(a.part(row, count * kTileRows, 0, a.depth), b.part(col, width, 0, b.depth), result, row, col);
      at = next;
    }
  });
}

// One expert's part of a grouped product.
template <class T>
struct Product {
  Operand<T> a, b;
  Result<T> result;

  int64_t cost() const { return a.lines * b.lines * (a.depth + 1); }
};

// The threads share a product that is a large part of the work. They take the others whole, largest first, which packs
// no operand twice and makes them wait for each other only once.
template <class T>
void multiply_each(std::vector<Product<T>> products) {
  std::sort(products.begin(), products.end(), [](const auto& x, const auto& y) { return x.cost() > y.cost(); });
  int64_t remaining = 0;
  for (const Product<T>& product : products) remaining += product.cost();
  const int runs = threads_for(remaining, remaining);

  std::atomic<size_t> next = 0;
  for (; next < products.size() && 3 * runs * products[next].cost() > remaining; ++next) {
    const Product<T>& product = products[next];
    multiply_matrices(product.a, product.b, product.result);
    remaining -= product.cost();
  }
  in_parallel(runs, [&](int) {
    for (size_t index = next++; index < products.size(); index = next++) {
      multiply_matrices(products[index].a, products[index].b, products[index].result, true);
    }
  });
}

// Some rows of a matrix.
template <class T>
View rows_of(View view, int64_t begin, int64_t end) {
  view.data = view.row<T>(begin);
  view.rows = end - begin;
  return view;
}

// One matrix of a stack.
template <class T>
View matrix_of(View stack, int64_t index) {
  stack.data = stack.at<T>(0, index, 0);
  stack.rows = stack.size[2];
  stack.pitch = stack.stride[2];
  return stack;
}

// A matrix with plain rows, as the operand whose lines are its columns.
template <class T>
Operand<T> transposed(const View& view) {
  return {view.row<T>(0), view.cols, view.rows, view.pitch, true};
}

}  // namespace

bool matvec(View a, const std::vector<View>& bs, View bias, View out) {
  int64_t width = 0;
  for (const View& b : bs) {
    if (b.dtype != a.dtype || b.cols != a.cols || !is_operand(b)) return false;
    width += b.rows;
  }
  if (!has_plain_rows(a) || out.cols != width || (bias && (bias.rows != 1 || bias.cols != width))) return false;
  if (bias && !has_plain_rows(bias)) return false;
  static thread_local Scratch scratch;
  const float* shift = bias ? columns(scratch, bias, width) : nullptr;
  with_type(out, [&](auto type) {
    using T = decltype(type);
    for (const View& b : bs) {
      multiply_vectors<T>(operand<T>(a), operand<T>(b), {out, shift, false});
      out.data = out.row<T>(0) + b.rows;
      if (shift) shift += b.rows;
    }
  });
  return true;
}

void matmul(View a, View b, View bias, View out, bool adds) {
  if (!out.rows || !out.cols) return;
  static thread_local Scratch scratch;
  with_type(out, [&](auto type) {
    using T = decltype(type);
    const Result<T> result{out, bias ? columns(scratch, bias, out.cols) : nullptr, adds};
    multiply_matrices(operand<T>(a), operand<T>(b), result);
  });
}

void grouped_matmul(View a, View bs, View biases, View ends, View out) {
  constexpr int64_t kMostVectors = 4;  // up to here, streaming an expert's weight beats packing it
  with_type(out, [&](auto type) {
    using T = decltype(type);
    std::vector<Product<T>> products;
    for (int64_t group = 0, begin = 0; group < ends.cols; begin = ends.row<int64_t>(0)[group++]) {
      const int64_t end = ends.row<int64_t>(0)[group];
      const Product<T> product{operand<T>(rows_of<T>(a, begin, end)), operand<T>(matrix_of<T>(bs, group)),
                               Result<T>{rows_of<T>(out, begin, end), biases.row<float>(group), false}};
      if (end - begin > kMostVectors) {
        products.push_back(product);
      } else if (end > begin) {
        multiply_vectors(product.a, product.b, product.result);
      }
    }
    multiply_each(std::move(products));
  });
}

void grouped_outer(View a, View b, View ends, View outs) {
  with_type(outs, [&](auto type) {
    using T = decltype(type);
    std::vector<Product<T>> products;
    for (int64_t group = 0, begin = 0; group < ends.cols; begin = ends.row<int64_t>(0)[group++]) {
      const int64_t end = ends.row<int64_t>(0)[group];
      products.push_back({transposed<T>(rows_of<T>(a, begin, end)), transposed<T>(rows_of<T>(b, begin, end)),
                          Result<T>{matrix_of<T>(outs, group), nullptr, false}});
    }
    multiply_each(std::move(products));
  });
}

}  // namespace oslo
