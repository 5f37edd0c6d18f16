#include "decode.h"

#include <stdexcept>

#include "products.h"
#include "rows.h"

namespace oslo {
namespace {

constexpr View kAbsent{};

View dense(void* data, Dtype dtype, int64_t a, int64_t b, int64_t c, int64_t cols) {
  return {data, dtype, {a, b, c, cols}, {b * c * cols, c * cols, cols, 1}, a * b * c, cols, cols};
}

View transposed(View matrix) {
  std::swap(matrix.size[2], matrix.size[3]);
  std::swap(matrix.stride[2], matrix.stride[3]);
  std::swap(matrix.rows, matrix.cols);
  matrix.pitch = matrix.stride[2];
  return matrix;
}

bool broadcasts(int64_t size, int64_t to) { return size == 1 || size == to; }

}  // namespace

BlockStep::BlockStep(const Shape& shape, View x, std::vector<Layer> layers, View cos, View sin, int64_t head_width)
    : shape_(shape), x_(x), cos_(cos), sin_(sin), layers_(std::move(layers)), head_width_(head_width) {
  out_ = 1 + shape.input_layers;
  up_ = out_ + (shape.is_parallel ? 1 : 2);
  down_ = up_ + (shape.is_gated ? 2 : 1);
  if (int(layers_.size()) != down_ + 1 || head_width < 1) return;
  for (int i = 1; shape.is_transposed && i <= down_; ++i)
    if (i <= out_ || i >= up_) layers_[i].first = transposed(layers_[i].first);
  if (!shape.is_interleaved) cos_.cols /= 2, sin_.cols /= 2;  // each angle is given twice
  if (fits()) heads_ = width_of(1, shape.input_layers) / head_width;
}

bool BlockStep::fits() const {
  const auto is_row = [&](const View& view, int64_t cols) {
    return !view || (view.dtype == x_.dtype && view.rows == 1 && view.cols == cols && has_plain_rows(view));
  };
  for (int i = 0; i <= down_; ++i) {
    const auto& [weight, bias] = layers_[i];
    if (i == 0 || (i > out_ && i < up_)) {
      if (!is_row(weight, x_.cols) || !is_row(bias, x_.cols)) return false;
      continue;
    }
    const bool ends_branch = i == out_ || i == down_;
    if (!weight || weight.dtype != x_.dtype || !is_operand(weight) || !is_row(bias, weight.rows)) return false;
    if ((ends_branch ? weight.rows : weight.cols) != x_.cols) return false;
    if (i >= up_ && !ends_branch && weight.rows != layers_[down_].first.cols) return false;
  }
  for (const View* table : {&cos_, &sin_}) {
    if (cos_ && !(*table && table->dtype == x_.dtype && has_plain_rows(*table) && table->cols == cos_.cols &&
                  2 * table->cols <= head_width_ && broadcasts(table->rows, x_.rows) && table->size[1] == table->rows))
      return false;
  }
  return has_plain_rows(x_) && width_of(1, shape_.input_layers) % head_width_ == 0;
}

int64_t BlockStep::width_of(int first, int count) const {
  int64_t width = 0;
  for (int i = first; i < first + count; ++i) width += layers_[i].first.rows;
  return width;
}

View BlockStep::room(int slot, int64_t cols) const {
  static thread_local Scratch scratch[4];
  return dense(scratch[slot].get(x_.rows * cols), x_.dtype, 1, 1, x_.rows, cols);
}

View BlockStep::normalized(const View& stream, int layer, float eps) const {
  std::vector<float> moments(2 * x_.rows);
  const View rstd = dense(moments.data(), Dtype::kFloat32, 1, 1, 1, x_.rows), y = room(0, x_.cols);
  const View mean = shape_.is_centered ? dense(&moments[x_.rows], Dtype::kFloat32, 1, 1, 1, x_.rows) : kAbsent;
  const auto& [weight, bias] = layers_[layer];
  norm_forward(stream, weight, bias, kAbsent, kAbsent, kAbsent, y, kAbsent, mean, rstd, eps, 0);
  return y;
}

View BlockStep::multiplied(const View& input, int first, int count, View out) const {
  View part = out;
  for (int i = first; i < first + count; ++i) {
    part.cols = layers_[i].first.rows;
    matvec(input, {layers_[i].first}, layers_[i].second, part);
    part.data = static_cast<char*>(part.data) + part.cols * (x_.dtype == Dtype::kFloat32 ? 4 : 2);
  }
  return out;
}

void BlockStep::project(View packed, int key_heads, float eps) {
  const int64_t width = heads_ * head_width_;
  const View out = cos_ ? room(1, width) : dense(packed.data, x_.dtype, 1, 1, x_.rows, width);
  multiplied(normalized(x_, 0, eps), 1, shape_.input_layers, out);
  if (!cos_) return;
  const auto by_head = [&](void* data) { return dense(data, x_.dtype, x_.rows, 1, heads_, head_width_); };
  rotary(by_head(out.data), cos_, sin_, by_head(packed.data), heads_ - key_heads, shape_.is_interleaved, false);
}

void BlockStep::finish(View q, View k, View v, View mask, View y, float scale, bool is_causal, int window, float eps) {
  const int64_t batch = x_.rows, heads = q.size[1];
  bool is_fit = heads * head_width_ == layers_[out_].first.cols;
  for (const View* held : {&k, &v}) {
    is_fit &= held->dtype == x_.dtype && has_plain_rows(*held) && std::equal(k.size, k.size + 4, held->size) &&
              k.size[0] == batch && k.size[1] && heads % k.size[1] == 0 && k.cols == head_width_;
  }
  if (mask) {
    is_fit &= mask.dtype != Dtype::kFloat16 && mask.dtype != Dtype::kInt64 && has_plain_rows(mask) &&
              broadcasts(mask.size[0], batch) && broadcasts(mask.size[1], heads) && mask.size[2] == 1 &&
              mask.cols == k.size[2];
  }
  if (!is_fit) throw std::invalid_argument("The cache or the attention mask does not fit this block or this batch.");

  const View mixed = room(1, heads * head_width_);
  attention_forward(q, k, v, mask, kAbsent, dense(mixed.data, x_.dtype, batch, 1, heads, head_width_), scale, is_causal,
                    window, 0);
  finish_after_attention(mixed, y, eps);
}

void BlockStep::finish_after_attention(View mixed, View y, float eps) {
  if (mixed.dtype != x_.dtype || mixed.rows != x_.rows || mixed.cols != layers_[out_].first.cols)
    throw std::invalid_argument("Attention's output does not fit this block or this batch.");
  const View stream = room(2, x_.cols);
  dropout_forward(multiplied(mixed, out_, 1, room(0, x_.cols)), kAbsent, x_, kAbsent, stream, 0);

  const View input = shape_.is_parallel ? normalized(x_, 0, eps) : normalized(stream, out_ + 1, eps);
  const View inner = multiplied(input, up_, down_ - up_, room(1, width_of(up_, down_ - up_)));
  const View activated = room(3, layers_[down_].first.cols);
  activation_forward(inner, kAbsent, activated, shape_.activation);
  dropout_forward(multiplied(activated, down_, 1, room(0, x_.cols)), kAbsent, stream, kAbsent, y, 0);
}

}  // namespace oslo
