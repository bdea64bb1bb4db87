// What a session does while its host is idle: it calibrates the host's model, and compresses the chunks that have gone
// cold. All of that runs on a thread of its own, and never touches the host's context.
#pragma once

#include "cache/stored_models.h"
#include "session/host_activity.h"

namespace kvseq {

// The thread owns a copy of this.
struct IdleWork {
    std::shared_ptr<CacheResources> resources;
    std::shared_ptr<HostActivity> activity;
    Calibrator calibrator; // may be empty
    Digest weights;
    Path model_file;

    // Works whenever `activity` allows, until that is closed.
    void operator()() const;

  private:
    void try_now(const char *warning, const std::function<void()> &task) const;
    void work() const;
    void calibrate(const StoredModel &model, Pool &pool) const;
    std::vector<store::Row> cold_chunks(const StoredModel &model) const;
};

} // namespace kvseq
