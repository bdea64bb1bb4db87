// The lock that a store's writers take, and how long they wait for it.
//
// A holder that is working keeps changing the store's folder, and is worth waiting for. A holder that was suspended may
// keep the lock for ever. So a timeout counts from the last change that was seen in the folder. That moment is shared
// by all the waits of a process, so a queue of saves does not wait out the same stuck holder once for each save.
#pragma once

#include "base/clock.h"
#include "base/files.h"
#include "store/config.h"

#include <atomic>
#include <filesystem>
#include <memory>
#include <mutex>
#include <optional>

namespace kvseq::store {

// Threads may share one WriterLock.
class WriterLock {
  public:
    // The timeout of a writer in the background.
    static constexpr double kLongTimeoutSeconds = 30;
    // The timeout of a writer that a host is waiting for.
    static constexpr double kShortTimeoutSeconds = 2;

    // Takes the lock, and creates the store's folder first if need be. Throws KVSEQ_ERR_BUSY once the holder has
    // changed nothing for `timeout_seconds`, or `*config.stop` is true.
    std::unique_ptr<FileLock> take(const Config &config, double timeout_seconds);

    // Limits every wait to the short timeout from now on, including the waits that are under way.
    void use_short_timeout() { has_short_timeout_ = true; }

    // Returns whether the lock was last found held, by a holder that has outlasted the short timeout.
    bool is_stuck();

  private:
    bool should_keep_waiting(const Config &config, double timeout_seconds);
    double seconds_unchanged(const Path &folder);

    std::atomic<bool> has_short_timeout_{false};

    // The mutex guards the two members after it.
    std::mutex mutex_;
    std::filesystem::file_time_type last_write_time_;
    std::optional<Stopwatch> unchanged_for_; // This is empty unless the lock was last found held.
};

} // namespace kvseq::store
