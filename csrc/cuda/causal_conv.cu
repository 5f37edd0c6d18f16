// The short causal convolution. A thread has one pack of channels, and slides a window along a run of tokens.
#include "pack.h"
// After the device's `Real`.
#include "../common/formulas.h"

#define OSLO_EACH_TAP(back) _Pragma("unroll") for (int back = 0; back < kTaps; ++back)

namespace oslo {
namespace {

constexpr int kTaps = 4;  // a shorter filter gets zeros
constexpr int kRunTokens = 16;

struct Convolution {
  View x, filter, starts, earlier;
  bool has_silu;

  OSLO_FUNCTION int64_t length() const { return x.size[2]; }
  OSLO_FUNCTION int taps() const { return int(filter.cols / x.cols) - 1; }
  OSLO_FUNCTION int64_t runs_in_row() const { return ceil_div(length(), kRunTokens); }
  OSLO_FUNCTION int64_t runs() const { return x.size[1] * runs_in_row(); }
};

// Some tokens of one row.
struct Run {
  int64_t row, begin, end;

  OSLO_DEVICE Run(const Convolution& conv, int64_t index)
      : row(index / conv.runs_in_row()), begin(index % conv.runs_in_row() * kRunTokens), end(begin + kRunTokens) {
    if (end > conv.length()) end = conv.length();
  }
};

// The filter, and the latest inputs. Both are counted back from the present token.
struct Window {
  Pack weights[kTaps], bias, inputs[kTaps];
  int in_document;  // how many of the inputs are

  OSLO_DEVICE Window(const Convolution& conv, Columns columns) {
    const float* filter = conv.filter.row<float>(0);
    const int taps = conv.taps();
    OSLO_EACH_TAP(back) weights[back] = load(back < taps ? filter + (taps - 1 - back) * conv.x.cols : nullptr, columns);
    bias = load(filter + taps * conv.x.cols, columns);
  }

  // Takes in the tokens before the run.
  template <class T>
  OSLO_DEVICE void start(const Convolution& conv, const Run& run, Columns columns) {
    in_document = 0;
    OSLO_EACH_TAP(back) inputs[back] = Pack{};
    for (int64_t token = run.begin + 1 - conv.taps(); token < run.begin; ++token) slide<T>(conv, run, token, columns);
  }

  template <class T>
  OSLO_DEVICE void slide(const Convolution& conv, const Run& run, int64_t token, Columns columns) {
    const View& starts = conv.starts;
    const bool is_start = token >= 0 && starts && starts.at<bool>(0, 0, run.row)[token * starts.stride[3]];
    in_document = is_start ? 1 : in_document + (in_document < conv.taps());
#pragma unroll
    for (int back = kTaps - 1; back > 0; --back) inputs[back] = back < in_document ? inputs[back - 1] : Pack{};
    const T* source = nullptr;
    if (token >= 0) source = conv.x.at<T>(0, run.row, token);
    if (token < 0 && conv.earlier) source = conv.earlier.at<T>(0, run.row, conv.taps() + token);
    inputs[0] = load(source, columns);
  }

  // The output, and its slope in the sum.
  OSLO_DEVICE Point at(const Convolution& conv, int lane) const {
    float sum = bias[lane];
    OSLO_EACH_TAP(back) sum += weights[back][lane] * inputs[back][lane];
    return conv.has_silu ? Silu::at(sum) : Point{sum, 1};
  }
};

template <class T>
__global__ void forward(Convolution conv, View out) {
  const Columns columns = own_columns(conv.x.cols);
  if (columns.count <= 0) return;
  Window window(conv, columns);
  for (int64_t index = blockIdx.y; index < conv.runs(); index += gridDim.y) {
    const Run run(conv, index);
    window.start<T>(conv, run, columns);
    for (int64_t token = run.begin; token < run.end; ++token) {
      window.slide<T>(conv, run, token, columns);
      Pack result;
      OSLO_EACH(lane) result[lane] = window.at(conv, lane).value;
      store(out.at<T>(0, run.row, token), columns, result);
    }
  }
}

// An input's gradient is complete once the window has passed it, which is some tokens into the next run.
template <class T>
__global__ void backward(Convolution conv, View dout, View dx, View dfilter) {
  const Columns columns = own_columns(conv.x.cols);
  if (columns.count <= 0) return;
  Window window(conv, columns);
  Pack dweights[kTaps]{}, dbias{};
  for (int64_t index = blockIdx.y; index < conv.runs(); index += gridDim.y) {
    const Run run(conv, index);
    window.start<T>(conv, run, columns);
    Pack dinputs[kTaps]{};
    for (int64_t token = run.begin; token < run.end + kTaps - 1; ++token) {
#pragma unroll
      for (int back = kTaps - 1; back > 0; --back) dinputs[back] = dinputs[back - 1];
      dinputs[0] = Pack{};
      if (token < conv.length()) {
        Pack dsum = load(dout.at<T>(0, run.row, token), columns);
        window.slide<T>(conv, run, token, columns);
        OSLO_EACH(lane) dsum[lane] *= window.at(conv, lane).slope;
        OSLO_EACH_TAP(back) {
          if (back < window.in_document) OSLO_EACH(lane) dinputs[back][lane] += window.weights[back][lane] * dsum[lane];
          if (token < run.end) OSLO_EACH(lane) dweights[back][lane] += window.inputs[back][lane] * dsum[lane];
        }
        if (token < run.end) OSLO_EACH(lane) dbias[lane] += dsum[lane];
      }
      const int64_t passed = token - (kTaps - 1);
      if (passed >= run.begin) store(dx.at<T>(0, run.row, passed), columns, dinputs[kTaps - 1]);
    }
  }
  if (!dfilter) return;
  float* sums = dfilter.row<float>(blockIdx.y);
  const int taps = conv.taps();
  OSLO_EACH_TAP(back) if (back < taps) store(sums + (taps - 1 - back) * conv.x.cols, columns, dweights[back]);
  store(sums + taps * conv.x.cols, columns, dbias);
}

Grid by_runs(const Convolution& conv, const View& partial_sums = {}) {
  if (conv.taps() > kTaps) throw std::invalid_argument("The convolution's filter has too many taps.");
  Grid grid = by_columns(conv.x);
  grid.blocks.y = runs_for(conv.runs(), 4096, {partial_sums});
  return grid;
}

}  // namespace

void causal_conv_forward(View x, View filter, View starts, View earlier, View out, bool has_silu) {
  const Convolution conv{x, filter, starts, earlier, has_silu};
  with_type(x, [&](auto type) { launch(forward<decltype(type)>, by_runs(conv), conv, out); });
}

void causal_conv_backward(View dout, View x, View filter, View starts, View earlier, View dx, View dfilter,
                          bool has_silu) {
  const Convolution conv{x, filter, starts, earlier, has_silu};
  with_type(x, [&](auto type) { launch(backward<decltype(type)>, by_runs(conv, dfilter), conv, dout, dx, dfilter); });
}

}  // namespace oslo
