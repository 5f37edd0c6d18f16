// Rotary position embeddings. A pair is features i and i + pairs, or 2i and 2i + 1 when interleaved.
#include "rows.h"

namespace oslo {

void rotary(View x, View cos, View sin, View y, int turned_heads, bool is_interleaved, bool is_inverse) {
  const int64_t length = x.size[1], heads = x.size[2], width = x.cols, pairs = cos.cols;
  View positions = x;
  positions.rows = x.size[0] * length;
  positions.cols = heads * width;
  with_types(x, cos, [&](auto type, auto table) {
    using T = decltype(type);
    using Table = decltype(table);
    for_rows(positions, [=](int64_t row, int) {
      const int64_t batch = row / length, position = row % length;
      const Table *cosines = cos.at<Table>(0, batch, position), *sines = sin.at<Table>(0, batch, position);
      // In fp32 and, if interleaved, for each feature: its own factor, and its partner's.
      static thread_local Scratch scratch;
      float *same = scratch.get(4 * (pairs + kLanes)), *other = same + 2 * (pairs + kLanes);
      for_vectors(pairs, [=](int64_t i, int n) OSLO_INLINE {
        const Vec c = load(cosines + i, n), s = load(sines + i, n) * (is_inverse ? -1.f : 1.f);
        if (!is_interleaved) return store(same + i, kLanes, c), store(other + i, kLanes, s);
        store(same + 2 * i, kLanes, shuffle<Zip<0>>(c, c));
        store(same + 2 * i + kLanes, kLanes, shuffle<Zip<1>>(c, c));
        store(other + 2 * i, kLanes, shuffle<Zip<0>>(-s, s));
        store(other + 2 * i + kLanes, kLanes, shuffle<Zip<1>>(-s, s));
      });

      for (int64_t head = 0; head < heads; ++head) {
        const T* in = x.at<T>(batch, position, head);
        T* out = y.at<T>(batch, position, head);
        const int64_t turned = head < turned_heads ? 2 * pairs : 0;
        if (is_interleaved) {
          for_vectors(turned, [=](int64_t i, int n) OSLO_INLINE {
            const Vec v = fetch(in + i, n);
            store(out + i, n, v * load(same + i, kLanes) + shuffle<Swap<1>>(v, v) * load(other + i, kLanes));
          });
        } else {
          for_vectors(turned / 2, [=](int64_t i, int n) OSLO_INLINE {
            const Vec a = fetch(in + i, n), b = fetch(in + pairs + i, n);
            const Vec c = load(same + i, kLanes), s = load(other + i, kLanes);
            store(out + i, n, a * c - b * s);
            store(out + pairs + i, n, b * c + a * s);
          });
        }
        for_vectors(width - turned, [=](int64_t i, int n) OSLO_INLINE {
          store(out + turned + i, n, fetch(in + turned + i, n));
        });
      }
    });
  });
}

}  // namespace oslo
