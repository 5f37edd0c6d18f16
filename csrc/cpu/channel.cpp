#include "channel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <system_error>

#include "waiting.h"

namespace oslo {
namespace {

constexpr int64_t kSlotBytes = 128 << 10;

// A rank holds a lock on one byte of the file. The system lifts it when the process ends, however it ends.
struct flock lock_of(int rank) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return lock;
}

// Takes the memory now, since a page that a full file system cannot give later would be a fatal signal.
bool allocate(int file, size_t bytes) {
#ifdef __linux__
  return (errno = posix_fallocate(file, 0, bytes)) == 0;
#else
  return ftruncate(file, bytes) == 0;
#endif
}

}  // namespace

struct Channel::Mailbox {
  alignas(64) std::atomic<uint64_t> sent;
  int64_t labels[2];  // the kind and the length of the message in each slot
  std::atomic<bool> has_failed;
  alignas(64) char slots[2][kSlotBytes];
};

Channel::Channel(const std::string& path, int rank, int ranks, double timeout_seconds)
    : rank_(rank), ranks_(ranks), timeout_seconds_(timeout_seconds) {
  const size_t bytes = ranks * sizeof(Mailbox);
  struct flock lock = lock_of(rank);
  file_ = open(path.c_str(), O_RDWR | O_CLOEXEC | (rank == 0 ? O_CREAT | O_EXCL : 0), 0600);
  const bool is_open = file_ >= 0 && (rank != 0 || allocate(file_, bytes)) && fcntl(file_, F_SETLK, &lock) == 0;
  void* memory = is_open ? mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0) : MAP_FAILED;
  if (memory == MAP_FAILED) {
    const int cause = errno;
    if (file_ >= 0) close(file_);
    throw std::system_error(cause, std::generic_category(), path);
  }
  mailboxes_ = static_cast<Mailbox*>(memory);
}

Channel::~Channel() {
  munmap(mailboxes_, ranks_ * sizeof(Mailbox));
  close(file_);
}

bool Channel::is_alive(int rank) const {
  struct flock lock = lock_of(rank);
  return fcntl(file_, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

void Channel::fail(int rank, const std::string& what) {
  failure_ =
      "Rank " + std::to_string(rank) + " of the " + std::to_string(ranks_) + " that share this collective " + what;
  mailboxes_[rank_].has_failed = true;
  throw std::runtime_error(failure_);
}

void Channel::wait_for(int rank) {
  const auto has_sent = [&] { return mailboxes_[rank].sent.load(std::memory_order_acquire) >= sent_; };
  if (spin_until(has_sent)) return;
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  while (!spin_until(has_sent)) {
    const double waited = std::chrono::duration<double>(Clock::now() - start).count();
    if (waited < 0.002) {
      std::this_thread::yield();
      continue;
    }
    // A rank may send its last message and then end, so the counter is read after its state.
    if (!is_alive(rank) && !has_sent()) fail(rank, "has exited. Its own error says why.");
    if (mailboxes_[rank].has_failed && !has_sent()) fail(rank, "has given up. Its own error says why.");
    if (waited > timeout_seconds_)
      fail(rank, "has not come: timed out after " + std::to_string(int64_t(timeout_seconds_)) + " seconds.");
    std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited / 32, 0.01)));
  }
}

template <class Take>
void Channel::exchange(Kind kind, const void* own, int64_t bytes, Take take) {
  if (!failure_.empty()) throw std::runtime_error(failure_);
  const int64_t label = bytes * kKinds + kind;
  for (int64_t offset = 0; offset == 0 || offset < bytes; offset += kSlotBytes) {
    const int64_t length = std::min(kSlotBytes, bytes - offset);
    const int slot = sent_ % 2;
    Mailbox& mine = mailboxes_[rank_];
    std::copy_n(static_cast<const char*>(own) + offset, length, mine.slots[slot]);
    mine.labels[slot] = label;
    mine.sent.store(++sent_, std::memory_order_release);
    for (int rank = 0; rank < ranks_; ++rank) {
      wait_for(rank);
      if (mailboxes_[rank].labels[slot] != label)
        fail(rank, "is in another one. Fuse and call the model alike on every rank.");
      take(rank, offset, mailboxes_[rank].slots[slot], length);
    }
  }
}

void Channel::all_reduce(float* values, int64_t count) {
  exchange(kReduce, values, count * sizeof(float), [&](int rank, int64_t offset, const char* bytes, int64_t length) {
    float* total = values + offset / sizeof(float);
    const float* part = reinterpret_cast<const float*>(bytes);
    for (size_t i = 0; i < length / sizeof(float); ++i) total[i] = rank == 0 ? part[i] : total[i] + part[i];
  });
}

void Channel::all_gather(const void* own, int64_t bytes, void* gathered) {
  exchange(kGather, own, bytes, [&](int rank, int64_t offset, const char* part, int64_t length) {
    std::copy_n(part, length, static_cast<char*>(gathered) + rank * bytes + offset);
  });
}

bool Channel::all_agree(int64_t number) {
  bool agree = true;
  exchange(kVote, &number, sizeof number, [&](int, int64_t, const char* theirs, int64_t) {
    agree &= std::memcmp(theirs, &number, sizeof number) == 0;
  });
  return agree;
}

}  // namespace oslo
