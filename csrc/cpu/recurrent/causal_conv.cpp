// The causal convolution, in blocks of tokens and channels whose filter and recent rows stay in the first cache.
#include <array>

#include "../rows.h"
#include "recurrent.h"
// After the vectors that it computes on.
#include "../../common/formulas.h"

namespace oslo {
namespace {

using namespace recurrent;

constexpr int64_t kTokens = 256, kChannels = 512;  // of a block
constexpr int64_t kRowsAhead = 4;                  // to prefetch
constexpr int kMostTaps = 8;                       // as in causal_conv.py
alignas(64) constexpr float kZeros[kChannels] = {};

struct ConvInputs {
  View x, filter, starts, earlier;
  bool has_silu;
};

// `Taps` is int or, for the usual count, a constant that unrolls the loops.
template <class T, class Taps>
struct Block {
  const ConvInputs& in;
  const Taps taps;
  const int64_t batch, begin, end, channel, width;
  alignas(64) float filter[kMostTaps + 1][kChannels];  // the weights from the newest token back, and then the bias

  using Window = std::array<const T*, kMostTaps>;

  Block(const ConvInputs& in, Taps taps, int64_t batch, int64_t begin, int64_t channel)
      : in(in),
        taps(taps),
        batch(batch),
        begin(begin),
        end(std::min(begin + kTokens, in.x.size[2])),
        channel(channel),
        width(std::min(kChannels, in.x.cols - channel)) {
    for (int back = 0; back <= taps; ++back) std::copy_n(in.filter.row<float>(0) + offset(back), width, filter[back]);
  }

  int64_t offset(int back) const { return (back == taps ? back : taps - 1 - back) * in.x.cols + channel; }
  T* row(const View& view, int64_t t) const { return view.at<T>(0, batch, t) + channel; }

  // The rows that token t reads, from itself back. Zeros stand for those of another document.
  Window window(int64_t t) const {
    Window rows;
    rows.fill(reinterpret_cast<const T*>(kZeros));
    for (int back = 0; back < taps && (back <= t || in.earlier); ++back) {
      rows[back] = back <= t ? row(in.x, t - back) : row(in.earlier, taps + t - back);
      if (back <= t && is_start(in.starts, batch, t - back)) break;
    }
    return rows;
  }

  OSLO_INLINE Point activated(const Window& rows, int64_t i, int n) const {
    Vec total = load(filter[taps] + i, n);
    for (int back = 0; back < taps; ++back) total += load(filter[back] + i, n) * load(rows[back] + i, n);
    return in.has_silu ? Silu::at(total) : Point{total, splat(1)};
  }

  void forward(const View& out) const {
    for (int64_t t = begin; t < end; ++t) {
      const Window rows = window(t);
      const T *next = row(in.x, t + kRowsAhead), *next_target = row(out, t + kRowsAhead);
      T* target = row(out, t);
      const auto value = [&](int64_t i, int n) OSLO_INLINE {
        __builtin_prefetch(next + i, 0, 2);
        __builtin_prefetch(next_target + i, 0, 2);
        return activated(rows, i, n).value;
      };
      map_vectors(width, value, [=](int64_t i, int n, Vec v) OSLO_INLINE { store(target + i, n, v); });
    }
  }

  // From the last token to the first, beginning with the later blocks' tokens that read this one's.
  void backward(const View& dout, const View& dx, float* dfilter) const {
    alignas(64) float recent[kMostTaps][kChannels], sums[kMostTaps + 1][kChannels];
    std::fill_n(sums[0], (taps + 1) * kChannels, 0.f);
    std::array<const float*, kMostTaps> readers;  // the gradients before the activation of the tokens that read token t
    readers.fill(kZeros);
    for (int64_t t = std::min(end + taps - 1, in.x.size[2]) - 1; t >= begin; --t) {
      const Window rows = window(t);
      const T *gradient = row(dout, t),
              *next[] = {row(in.x, t - taps - kRowsAhead), row(dout, t - kRowsAhead), row(dx, t - kRowsAhead)};
      float* dtotal = recent[t % taps];
      const auto through_activation = [&](int64_t i, int n) OSLO_INLINE {
        for (const T* ahead : next) __builtin_prefetch(ahead + i, 0, 2);
        return load(gradient + i, n) * activated(rows, i, n).slope;
      };
      map_vectors(width, through_activation, [=](int64_t i, int, Vec v) OSLO_INLINE { store(dtotal + i, kLanes, v); });
      std::copy_backward(readers.begin(), readers.end() - 1, readers.end());
      readers[0] = dtotal;

      if (t < end) {
        T* target = row(dx, t);
        for_vectors(width, [&, rows, readers](int64_t i, int n) OSLO_INLINE {
          const Vec own = load(dtotal + i, kLanes);
          Vec total{};
          for (int back = 0; back < taps; ++back) {
            total += load(filter[back] + i, n) * load(readers[back] + i, kLanes);
            add_to(sums[back], i, kLanes, own * load(rows[back] + i, n));
          }
          add_to(sums[taps], i, kLanes, own);
          store(target + i, n, total);
        });
      }
      if (is_start(in.starts, batch, t)) readers.fill(kZeros);
    }
    if (!dfilter) return;
    for (int back = 0; back <= taps; ++back) {
      float* target = dfilter + offset(back);
      for_vectors(width, [&](int64_t i, int n) OSLO_INLINE { add_to(target, i, n, load(sums[back] + i, n)); });
    }
  }
};

// Calls body(block, run) for each block, in at most `most_runs` threads.
template <class Body>
void for_blocks(const ConvInputs& in, int64_t most_runs, Body body) {
  const int64_t across = ceil_div(in.x.cols, kChannels), along = ceil_div(in.x.size[2], kTokens);
  const int64_t blocks = in.x.size[1] * along * across;
  const int runs = threads_for(std::min(blocks, most_runs), in.x.rows * in.x.cols),
            taps = in.filter.cols / in.x.cols - 1;
  const auto with_taps = [&](auto type, auto count) {
    in_parallel(runs, [&](int run) {
      for (int64_t index = blocks * run / runs; index < blocks * (run + 1) / runs; ++index) {
        const int64_t batch = index / across / along, begin = index / across % along * kTokens;
        body(Block<decltype(type), decltype(count)>(in, count, batch, begin, index % across * kChannels), run);
      }
    });
  };
  with_type(in.x,
            [&](auto type) { taps == 4 ? with_taps(type, std::integral_constant<int, 4>{}) : with_taps(type, taps); });
}

}  // namespace

void causal_conv_forward(View x, View filter, View starts, View earlier, View out, bool has_silu) {
  for_blocks({x, filter, starts, earlier, has_silu}, x.rows * x.cols,
             [&](const auto& block, int) { block.forward(out); });
}

void causal_conv_backward(View dout, View x, View filter, View starts, View earlier, View dx, View dfilter,
                          bool has_silu) {
  if (dfilter) std::fill_n(dfilter.row<float>(0), dfilter.rows * dfilter.cols, 0.f);
  for_blocks({x, filter, starts, earlier, has_silu}, dfilter ? dfilter.rows : x.rows * x.cols,
             [&](const auto& block, int run) { block.backward(dout, dx, dfilter.row<float>(run)); });
}

}  // namespace oslo
