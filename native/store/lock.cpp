#include "store/lock.h"

namespace kvseq::store {

std::unique_ptr<FileLock> WriterLock::take(const Config &config, double patience) {
    if (!is_present(config.folder())) {
        config.files->make_folder(config.directory);
        config.files->make_folder(config.folder());
    }
    auto held = std::make_unique<FileLock>(config.folder() / "kvseq.lock", [&] {
        const double most = is_hurried_ ? std::min(patience, kShortPatience) : patience;
        return seconds_unchanged(config.folder()) < most && !(config.stop && *config.stop);
    });
    const std::scoped_lock lock(mutex_);
    since_.reset();
    return held;
}

bool WriterLock::is_stuck() {
    const std::scoped_lock lock(mutex_);
    return since_ && since_->seconds() > kShortPatience;
}

double WriterLock::seconds_unchanged(const Path &folder) {
    std::error_code unknown;
    const auto change = std::filesystem::last_write_time(folder, unknown);
    const std::scoped_lock lock(mutex_);
    if (!since_ || change != last_change_) {
        since_.emplace();
        last_change_ = change;
    }
    return since_->seconds();
}

} // namespace kvseq::store
