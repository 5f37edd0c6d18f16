// Widens 4-bit codes: a look-up in a table of 16 values, times the scale of the code's block.
#include "products.h"
#include "rows.h"

namespace oslo {
namespace {

// The codes of one vector. A byte's upper half comes first.
OSLO_FUNCTION Bits read_codes(const uint8_t* bytes) {
  uint32_t first = 0, second = 0;  // eight codes each
  std::memcpy(&first, bytes, std::min(kLanes / 2, 4));
  if constexpr (kLanes > 8) std::memcpy(&second, bytes + 4, 4);
  const Bits lane = lane_index();
  const Bits word = lane < 8 ? Bits{} + first : Bits{} + second;
  return word >> (4 * ((lane % 8) ^ 1)) & 15;
}

OSLO_FUNCTION Vec look_up(const float* table, Bits codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)codes, load(table, 16));
#elif defined(__AVX2__)
  const Vec low = _mm256_permutevar8x32_ps(load(table, 8), (__m256i)codes);
  const Vec high = _mm256_permutevar8x32_ps(load(table + 8, 8), (__m256i)codes);
  return codes < 8 ? low : high;
#else
  return Vec{table[codes[0]], table[codes[1]], table[codes[2]], table[codes[3]]};
#endif
}

}  // namespace

void widen_four_bits(View codes, View scales, View table, View out) {
  const int64_t block_size = out.cols / scales.cols;
  with_type(out, [&](auto type) {
    using T = decltype(type);
    for_rows(out, [=](int64_t row, int) {
      const uint8_t* bytes = codes.row<uint8_t>(row);
      const float* row_scales = scales.row<float>(row);
      float values[16];  // a copy, which can stay in registers
      std::copy_n(table.row<float>(0), 16, values);
      T* target = out.row<T>(row);
      for (int64_t block = 0; block < scales.cols; ++block) {
        const float scale = row_scales[block];
        for (int64_t i = block * block_size, end = i + block_size; i < end; i += kLanes) {
          store(target + i, kLanes, look_up(values, read_codes(bytes + i / 2)) * scale);
        }
      }
    });
  });
}

}  // namespace oslo
