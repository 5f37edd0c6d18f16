// Rotary position embeddings. A block takes one position. A thread takes kPack pairs of one head, or copies one pack
// of the features past the pairs.
#include "pack.h"

namespace oslo {
namespace {

OSLO_FUNCTION int items_in_head(int64_t width, int64_t pairs) {
  return int(ceil_div(pairs, kPack) + ceil_div(width - 2 * pairs, kPack));
}

// `v` holds kPack pairs: side by side if they are interleaved, and otherwise one half of each in each pack.
template <bool kIsInterleaved>
OSLO_DEVICE void rotate(Pack (&v)[2], const Pack& cos, const Pack& sin, float direction) {
  OSLO_EACH(lane) {
    float& a = kIsInterleaved ? v[2 * lane / kPack][2 * lane % kPack] : v[0][lane];
    float& b = kIsInterleaved ? v[2 * lane / kPack][2 * lane % kPack + 1] : v[1][lane];
    const float turned = a * cos[lane] - b * sin[lane] * direction;
    b = b * cos[lane] + a * sin[lane] * direction;
    a = turned;
  }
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
        rotate<kIsInterleaved>(v, c, s, direction);
      }
      store(out, low, v[0]);
      store(out, high, v[1]);
    }
  }
}

constexpr int kAlignedThreads = 128;

// The usual case of `turn`: aligned heads, all of whose features are in pairs. The grid's x is the position and its y
// a part of the heads, so a thread has no loop, and its four loads are in flight together.
template <class T, class Angle, bool kIsInterleaved>
__global__ void __launch_bounds__(kAlignedThreads)
    turn_aligned(View x, View cos, View sin, View y, int turned_heads, float direction) {
  const unsigned pairs = cos.cols, length = x.size[1], items = pairs / kPack;
  const unsigned index = blockIdx.y * blockDim.x + threadIdx.x;
  const int head = index / items, angle = index % items * kPack;
  if (head >= x.size[2]) return;
  const unsigned batch = blockIdx.x / length, position = blockIdx.x % length;
  const int low = kIsInterleaved ? 2 * angle : angle, high = low + (kIsInterleaved ? kPack : pairs);

  const T* in = x.at<T>(batch, position, head);
  const auto first = StoredPack<T>::read(in + low), second = StoredPack<T>::read(in + high);
  const auto c = StoredPack<Angle>::read(cos.at<Angle>(0, batch, position) + angle);
  const auto s = StoredPack<Angle>::read(sin.at<Angle>(0, batch, position) + angle);
  Pack v[2] = {first.widened(), second.widened()};
  if (head < turned_heads) rotate<kIsInterleaved>(v, c.widened(), s.widened(), direction);
  T* out = y.at<T>(batch, position, head);
  store_aligned(out + low, v[0]);
  store_aligned(out + high, v[1]);
}

}  // namespace

void rotary(View x, View cos, View sin, View y, int turned_heads, bool is_interleaved, bool is_inverse) {
  const float direction = is_inverse ? -1.f : 1.f;
  const int64_t positions = x.size[0] * x.size[1], items = x.size[2] * (cos.cols / kPack);
  const auto views = {x, cos, sin, y};
  const bool is_aligned = std::all_of(views.begin(), views.end(), has_aligned_strides);
  const bool fits_grid = positions < 1 << 30 && items < 65535 * kAlignedThreads;
  if (is_aligned && x.cols == 2 * cos.cols && fits_grid) {
    const Grid grid{dim3(unsigned(positions), unsigned(ceil_div(items, kAlignedThreads))),
                    threads_for(items, kAlignedThreads)};
    return with_types(x, cos, [&](auto type, auto angle_type) {
      using T = decltype(type);
      using Angle = decltype(angle_type);
      const auto interleaved = turn_aligned<T, Angle, true>, halves = turn_aligned<T, Angle, false>;
      launch(is_interleaved ? interleaved : halves, grid, x, cos, sin, y, turned_heads, direction);
    });
  }

  const Grid grid{dim3(runs_for(positions, 1 << 30, {})),
                  threads_for(x.size[2] * items_in_head(x.cols, cos.cols), kMaxThreads)};
  with_type(x, [&](auto type) {
    using T = decltype(type);
    const auto interleaved = turn<T, true>, halves = turn<T, false>;
    launch(is_interleaved ? interleaved : halves, grid, x, cos, sin, y, turned_heads, direction);
  });
}

}  // namespace oslo
