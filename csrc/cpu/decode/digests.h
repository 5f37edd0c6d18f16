// Tells whether a tensor still holds the values that it held, whoever may have written to it and however.
#pragma once

#include <vector>

#include "../rows.h"

namespace oslo::decode {

// A hash of each row. A change within four bytes of a row always shows, and any other all but once in 2^32 times.
class RowDigests {
 public:
  // The tensor's memory must last for as long as `have_changed` is called.
  explicit RowDigests(View tensor);

  // Compares every `parts`-th row, beginning with row `part`. A tensor with fewer rows than that has one compared.
  bool have_changed(int64_t part, int64_t parts) const;

 private:
  uint64_t digest(int64_t row) const;

  View tensor_;
  std::vector<uint64_t> digests_;
};

}  // namespace oslo::decode
