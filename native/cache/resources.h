// What all of a session's prefix caches share.
#pragma once

#include "base/background.h"
#include "model/profiles.h"
#include "options/settings.h"
#include "store/deferred.h"

namespace kvseq {

// Threads may share one. A thread that is stuck in the disk keeps it alive after its session has gone.
struct CacheResources {
    const CacheOptions options;
    const StoreOptions store_options;
    const int n_threads; // for the codec

    const store::Store store;
    Profiles profiles;
    store::DeferredCheckpoints deferred_checkpoints;
    const Background background;

    std::atomic<double> shared_store_failed_at{0}; // by the store's clock
    std::atomic<bool> is_closed{false};            // tells the background threads to stop

    CacheResources(const StoreOptions &of_store, CacheOptions of_cache, int codec_threads,
                   std::shared_ptr<kernels::Device> device = {})
        : options(std::move(of_cache)), store_options(of_store), n_threads(codec_threads), store(of_store.open()),
          profiles(of_store, std::move(device)) {}
};

} // namespace kvseq
