// Waiting for the writers' lock. A writer that works keeps changing the store's folder, and is worth waiting for. One
// that was suspended may hold the lock for ever. So patience counts from the last change that was seen, and all of
// a process's waits spend the same patience.
#pragma once

#include "base/threads.h"
#include "store/transaction.h"

#include <memory>

namespace kvseq::store {

// Threads may share one.
class WriterLock {
  public:
    // Seconds: of a writer that nobody waits for, and of one that a host does wait for.
    static constexpr double kLongPatience = 30, kShortPatience = 2;

    // Throws KVSEQ_ERR_BUSY.
    std::unique_ptr<FileLock> take(const Config &config, double patience);
    // Gives every wait short patience, those under way too.
    void hurry() { is_hurried_ = true; }
    // Whether the holder has outlasted short patience.
    bool is_stuck();

  private:
    double seconds_unchanged(const Path &folder);

    std::atomic<bool> is_hurried_{false};
    std::mutex mutex_;
    std::filesystem::file_time_type last_change_;
    std::optional<Stopwatch> since_; // empty unless the lock was last found held
};

} // namespace kvseq::store
