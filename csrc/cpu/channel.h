// Collectives between the ranks of one machine, through a file in shared memory.
//
// Each rank writes a message into its own slot, raises its counter, and reads the others' slots once theirs are raised.
// It has two slots, used in turn: nobody can be two messages ahead of a rank that is still reading.
#pragma once

#include <cstdint>
#include <string>

namespace oslo {

class Channel {
 public:
  // The first rank creates the file, before the others open it. Throws std::system_error if that fails.
  Channel(const std::string& path, int rank, int ranks, double timeout_seconds);
  ~Channel();
  Channel(const Channel&) = delete;

  int ranks() const { return ranks_; }

  // These throw std::runtime_error if a rank has died, is late, or is in another collective. So does every later call.
  // Sums in the order of the ranks, so that all get the same bits.
  void all_reduce(float* values, int64_t count);
  void all_gather(const void* own, int64_t bytes, void* gathered);
  // Whether every rank has given this same number.
  bool all_agree(int64_t number);

 private:
  enum Kind : int64_t { kReduce, kGather, kVote, kKinds };
  struct Mailbox;

  // Calls take(rank, offset, that rank's bytes, their number) for each piece of the message and each rank in turn.
  template <class Take>
  void exchange(Kind kind, const void* own, int64_t bytes, Take take);
  void wait_for(int rank);
  bool is_alive(int rank) const;
  [[noreturn]] void fail(int rank, const std::string& what);

  int rank_, ranks_, file_;
  double timeout_seconds_;
  Mailbox* mailboxes_;
  uint64_t sent_ = 0;
  std::string failure_;
};

}  // namespace oslo
