// Rotary position embeddings. A block takes one position. A thread takes kPack pairs of one head, or copies one pack
// of the features past the pairs.
#include "pack.h"

namespace oslo {
namespace {

OSLO_FUNCTION int items_in_head(int64_t width, int64_t pairs) {
  return int(ceil_div(pairs, kPack) + ceil_div(width - 2 * pairs, kPack));
}

template <class T, bool kIsInterleaved>
__global__ void __launch_bounds__(kMaxThreads)
    turn(View x, View cos, View sin, View y, int turned_heads, float direction) {
  const int64_t pairs = cos.cols, length = x.size[1];
  const int turning_items = int(ceil_div(pairs, kPack)), items = items_in_head(x.cols, pairs);
  for (int64_t row = blockIdx.x; row < x.size[0] * length; row += gridDim.x) {
    const int64_t batch = row / length, position = row % length;
    for (int index = threadIdx.x; index < x.size[2] * items; index += blockDim.x) {
      const int head = index / items, item = index % items;
      const T* in = x.at<T>(batch, position, head);
      T* out = y.at<T>(batch, position, head);
      if (item >= turning_items) {
        const Columns rest = columns_from(2 * pairs + (item - turning_items) * kPack, x.cols);
        store(out, rest, load(in, rest));
        continue;
      }

      const Columns angles = columns_from(item * kPack, pairs);
      const Columns low = kIsInterleaved ? columns_from(2 * angles.at, 2 * pairs) : angles;
      const Columns high =
          kIsInterleaved ? columns_from(low.at + kPack, 2 * pairs) : Columns{pairs + angles.at, angles.count};
      Pack v[2] = {load(in, low), load(in, high)};
      if (head < turned_heads) {
        const Pack c = load_any(cos, angles, cos.offset(0, batch, position));
        const Pack s = load_any(sin, angles, sin.offset(0, batch, position));
        OSLO_EACH(lane) {
          float& a = kIsInterleaved ? v[2 * lane / kPack][2 * lane % kPack] : v[0][lane];
          float& b = kIsInterleaved ? v[2 * lane / kPack][2 * lane % kPack + 1] : v[1][lane];
          const float turned = a * c[lane] - b * s[lane] * direction;
          b = b * c[lane] + a * s[lane] * direction;
          a = turned;
        }
      }
      store(out, low, v[0]);
      store(out, high, v[1]);
    }
  }
}

}  // namespace

void rotary(View x, View cos, View sin, View y, int turned_heads, bool is_interleaved, bool is_inverse) {
  const Grid grid{dim3(runs_for(x.size[0] * x.size[1], 1 << 30, {})),
                  threads_for(x.size[2] * items_in_head(x.cols, cos.cols), kMaxThreads)};
  with_type(x, [&](auto type) {
    using T = decltype(type);
    const auto interleaved = turn<T, true>, halves = turn<T, false>;
    launch(is_interleaved ? interleaved : halves, grid, x, cos, sin, y, turned_heads, is_inverse ? -1.f : 1.f);
  });
}

}  // namespace oslo
