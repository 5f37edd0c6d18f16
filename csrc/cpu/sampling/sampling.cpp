// Takes the rows through their rounds, on threads and between tensor ranks.
#include <atomic>

#include "row.h"
#include "twister.h"

namespace oslo::sampling {
namespace {

constexpr int64_t kRowsInWave = 32;  // that tensor ranks take through the rounds together

// Calls body(index) for each index, on whichever thread is free: rows differ in their settings.
template <class Body>
void share_out(int64_t count, int threads, Body body) {
  std::atomic<int64_t> next = 0;
  in_parallel(threads, [&](int) {
    for (int64_t index; (index = next++) < count;) body(index);
  });
}

// Rows whose rounds share their exchanges.
struct Wave {
  Row* rows;
  int64_t count, width;
  Channel* channel;

  // One round of the rows that are due, which are the same on all ranks. Returns whether there are any.
  template <class Message, class IsDue>
  bool round(Message (Row::*work)(), IsDue is_due) const {
    std::vector<Row*> due;
    for (Row* row = rows; row < rows + count; ++row)
      if (is_due(*row)) due.push_back(row);
    const int64_t size = due.size(), ranks = channel ? channel->ranks() : 1;
    if (size == 0) return false;

    std::vector<Message> own(size), all(size * ranks), of_row(ranks);
    share_out(size, threads_for(size, size * width), [&](int64_t index) { own[index] = (due[index]->*work)(); });
    if (channel) channel->all_gather(own.data(), size * sizeof(Message), all.data());
    else all = own;
    for (int64_t index = 0; index < size; ++index) {
      for (int64_t rank = 0; rank < ranks; ++rank) of_row[rank] = all[rank * size + index];
      due[index]->hear(of_row);
    }
    return true;
  }

  void run() const {
    const auto is_trying = [](const Row& row) { return row.stage() == Row::Stage::kTrial; };
    const auto is_searching = [](const Row& row) { return row.is_searching(); };
    const auto is_drawing = [](const Row& row) { return row.stage() == Row::Stage::kDraw; };
    round(&Row::read, [](const Row&) { return true; });
    round(&Row::bid, is_trying);
    round(&Row::rank_winner, is_trying);
    while (round(&Row::narrow, is_searching)) round(&Row::measure, is_searching);
    round(&Row::weigh, is_drawing);
    round(&Row::bid, is_drawing);
  }
};

}  // namespace

std::vector<Draw> sample(const View& logits, const std::vector<Settings>& settings, const Split& split) {
  const int64_t count = settings.size();
  std::vector<Draw> draws(count);
  const auto run_wave = [&](int64_t first, int64_t size) {
    static thread_local std::vector<Row> rows;  // which keep their memory
    if (int64_t(rows.size()) < size) rows.resize(size);
    for (int64_t i = 0; i < size; ++i) rows[i].start(logits, first + i, settings[first + i], split);
    Wave{rows.data(), size, logits.cols, split.channel}.run();
    for (int64_t i = 0; i < size; ++i) draws[first + i] = rows[i].draw();
  };

  if (split.channel) {
    for (int64_t first = 0; first < count; first += kRowsInWave) run_wave(first, std::min(kRowsInWave, count - first));
  } else {  // a thread finishes a row while that is in its cache
    share_out(count, threads_for(count, count * logits.cols), [&](int64_t row) { run_wave(row, 1); });
  }
  return draws;
}

void reserve_noise(const std::vector<View>& generator_states, const std::vector<int>& owners, View starts,
                   int64_t vocabulary) {
  const int64_t count = generator_states.size();
  share_out(count, threads_for(count, count * vocabulary), [&](int64_t generator) {
    uint8_t* state = generator_states[generator].row<uint8_t>(0);
    Twister twister(state);
    for (size_t row = 0; row < owners.size(); ++row) {
      if (owners[row] != generator) continue;
      std::copy_n(state, Twister::kStateBytes, starts.row<uint8_t>(row));
      twister.skip(2 * vocabulary);
      twister.save(state);
    }
  });
}

}  // namespace oslo::sampling
