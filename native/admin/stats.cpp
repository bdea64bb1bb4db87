#include "admin/stats.h"

#include "cache/counters.h"
#include "cache/stored_models.h"
#include "model/profiles.h"
#include "store/inventory.h"
#include "store/raw_tier.h"

#include <cmath>

namespace kvseq {
namespace {

uint64_t bytes_of_profiles(const StoreOptions &options) {
    uint64_t bytes = 0;
    for (const Path &path : Profiles(options).files()) {
        bytes += size_of(path);
    }
    return bytes;
}

// It may be negative.
int64_t bytes_saved(uint64_t before, uint64_t after) { return static_cast<int64_t>(before - after); }

} // namespace

Json report_models(const StoreOptions &options) {
    const Profiles profiles(options);
    Json models = Json::array();
    for (const StoredModel &model : stored_models(options.open(), options.calibrates())) {
        models.push_back({{"model", model.name},
                          {"hot_tokens", store::count_tokens(model.raw_chunks)},
                          {"calibration", describe_calibration(model, profiles, options.calibrates())}});
    }
    return models;
}

Json report_stats(const StoreOptions &options) {
    store::Inventory inventory = store::take_inventory(options.open());
    const auto count = [&](const char *counter) { return std::llround(inventory.numbers[counter]); };
    return {{"directory", options.folder().string()},
            {"bytes", inventory.usage},
            {"max_bytes", inventory.capacity != 0 ? Json(inventory.capacity) : Json()},
            {"hot_bytes", inventory.raw_tier_bytes},
            {"max_hot_bytes", inventory.usage != 0 ? Json(inventory.max_raw_tier_bytes) : Json()},
            {"profile_bytes", bytes_of_profiles(options)},
            {"entries", inventory.entries.size()},
            {"chunks", inventory.n_chunks},
            {"tokens", inventory.n_tokens},
            {"hits", count(counters::kHits)},
            {"misses", count(counters::kMisses)},
            {"tokens_restored", count(counters::kTokensRestored)},
            {"prefill_seconds_saved", inventory.numbers[counters::kSecondsSaved]},
            {"raw_bytes", inventory.unshared_bytes},
            {"bytes_saved_by_sharing", bytes_saved(inventory.unshared_bytes, inventory.raw_bytes)},
            {"bytes_saved_by_coding", bytes_saved(inventory.raw_bytes, inventory.coded_bytes)},
            {"models", report_models(options)}};
}

} // namespace kvseq
