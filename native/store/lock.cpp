#include "store/lock.h"

#include <algorithm>

namespace kvseq::store {

std::unique_ptr<FileLock> WriterLock::take(const Config &config, double timeout_seconds) {
    if (!is_present(config.first_folder())) {
        // There are two calls so that both folders are private.
        config.files->make_folder(config.directory);
        config.files->make_folder(config.first_folder());
    }
    const auto keep_waiting = [&] { return should_keep_waiting(config, timeout_seconds); };
    auto held = std::make_unique<FileLock>(config.lock_file(), keep_waiting);

    const std::scoped_lock lock(mutex_);
    unchanged_for_.reset();
    return held;
}

bool WriterLock::is_stuck() {
    const std::scoped_lock lock(mutex_);
    return unchanged_for_ && unchanged_for_->seconds() > kShortTimeoutSeconds;
}

bool WriterLock::should_keep_waiting(const Config &config, double timeout_seconds) {
    if (has_short_timeout_) {
        timeout_seconds = std::min(timeout_seconds, kShortTimeoutSeconds);
    }
    const bool has_time_left = seconds_unchanged(config.folder()) < timeout_seconds;
    const bool is_stopped = config.stop && *config.stop;
    return has_time_left && !is_stopped;
}

// Returns how long this process has seen the folder stay the same while someone else held the lock.
double WriterLock::seconds_unchanged(const Path &folder) {
    const std::filesystem::file_time_type write_time = modified_at(folder);

    const std::scoped_lock lock(mutex_);
    if (!unchanged_for_ || write_time != last_write_time_) {
        unchanged_for_.emplace();
        last_write_time_ = write_time;
    }
    return unchanged_for_->seconds();
}

} // namespace kvseq::store
