#include "digests.h"

#include <atomic>
#include <stdexcept>

namespace oslo::decode {
namespace {

// For a given state, no two words give the same result.
OSLO_FUNCTION Bits mixed(Bits state, Bits words) {
  const Bits product = (state ^ words) * 0x9e3779b1u;
  return product ^ (product >> 15);
}

// Calls body(index) for each of `count` rows of `cols` elements, on as many threads as that is worth.
template <class Body>
void for_each_row(int64_t count, int64_t cols, Body body) {
  const int runs = threads_for(count, count * cols / 16);  // hashing an element is little work
  in_parallel(runs, [&](int run) {
    for (int64_t index = count * run / runs, end = count * (run + 1) / runs; index < end; ++index) body(index);
  });
}

}  // namespace

RowDigests::RowDigests(View tensor) : tensor_(tensor), digests_(tensor.rows) {
  const bool is_floating = tensor.dtype == Dtype::kFloat32 || tensor.dtype == Dtype::kBFloat16;
  if (!tensor || !is_floating || tensor.size[0] != 1 || (tensor.cols > 1 && tensor.stride[3] != 1))
    throw std::invalid_argument("The decoding step cannot take this weight.");
  for_each_row(tensor.rows, tensor.cols, [&](int64_t row) { digests_[row] = digest(row); });
}

bool RowDigests::have_changed(int64_t part, int64_t parts) const {
  if (part < 0 || parts < 1) throw std::invalid_argument("There is no such part.");
  const int64_t step = std::min(parts, tensor_.rows), first = part % step;
  std::atomic<bool> differs = false;
  for_each_row(ceil_div(tensor_.rows - first, step), tensor_.cols, [&](int64_t index) {
    const int64_t row = first + index * step;
    if (!differs.load(std::memory_order_relaxed) && digest(row) != digests_[row]) differs = true;
  });
  return differs;
}

uint64_t RowDigests::digest(int64_t row) const {
  constexpr int64_t kBytes = sizeof(Bits);
  const int64_t size = tensor_.dtype == Dtype::kFloat32 ? 4 : 2, bytes = tensor_.cols * size;
  const int64_t start = tensor_.offset(0, row / tensor_.size[2], row % tensor_.size[2]);
  const char* values = static_cast<const char*>(tensor_.data) + start * size;

  Bits even{}, odd{};  // two chains, so that neither waits for its multiplication
  int64_t at = 0;
  for (; at + 2 * kBytes <= bytes; at += 2 * kBytes) {
    even = mixed(even, read<Bits>(values + at, kBytes));
    odd = mixed(odd, read<Bits>(values + at + kBytes, kBytes));
  }
  for (; at < bytes; at += kBytes) even = mixed(even, read<Bits>(values + at, std::min(kBytes, bytes - at)));

  const Bits lanes = mixed(mixed(mixed(lane_index(), even), odd), Bits{});
  uint64_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += lanes[lane];
  return total;
}

}  // namespace oslo::decode
