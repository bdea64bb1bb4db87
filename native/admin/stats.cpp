#include "admin/stats.h"

#include "cache/counters.h"
#include "cache/root.h"
#include "cache/stored_models.h"
#include "model/profiles.h"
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

// Adds up the tries of each model, by its profile's key.
std::map<Digest, store::TierBytes> bytes_by_model(const store::Store &store, const store::Inventory &inventory) {
    std::map<Digest, store::TierBytes> totals;
    for (const auto &[root, bytes] : inventory.bytes_by_root) {
        const Json identity = describe_root(store, root).value("identity", Json());
        if (identity.is_object()) {
            store::TierBytes &total = totals[Identity::profile_key_of(identity)];
            total.raw += bytes.raw;
            total.compressed += bytes.compressed;
        }
    }
    return totals;
}

Json token_hit_rate(std::map<std::string, double> &numbers) {
    const double n_prompt = numbers[counters::kPromptTokens];
    if (n_prompt <= 0) {
        return nullptr;
    }
    // Earlier releases counted restored tokens and none of the others, so that count may cover more requests.
    const double n_reused = numbers[counters::kTokensFromMemory] + numbers[counters::kTokensRestored];
    return std::max(0.0, std::min(n_reused, n_prompt - numbers[counters::kTokensEvaluated])) / n_prompt;
}

} // namespace

Json report_models(const StoreOptions &options, const store::Inventory &inventory) {
    const Profiles profiles(options);
    const store::Store store = options.open();
    std::map<Digest, store::TierBytes> bytes = bytes_by_model(store, inventory);
    Json models = Json::array();
    for (const StoredModel &model : stored_models(store, options.calibrates())) {
        models.push_back({{"model", model.name},
                          {"compressed_bytes", bytes[model.profile_key].compressed},
                          {"hot_bytes", bytes[model.profile_key].raw},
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
            {"requests", count(counters::kRequests)},
            {"hits", count(counters::kHits)},
            {"misses", count(counters::kMisses)},
            {"prompt_tokens", count(counters::kPromptTokens)},
            {"tokens_from_memory", count(counters::kTokensFromMemory)},
            {"tokens_restored", count(counters::kTokensRestored)},
            {"tokens_evaluated", count(counters::kTokensEvaluated)},
            {"token_hit_rate", token_hit_rate(inventory.numbers)},
            {"prefill_seconds_saved", inventory.numbers[counters::kSecondsSaved]},
            {"raw_bytes", inventory.unshared_bytes},
            {"bytes_saved_by_sharing", bytes_saved(inventory.unshared_bytes, inventory.raw_bytes)},
            {"bytes_saved_by_coding", bytes_saved(inventory.raw_bytes, inventory.coded_bytes)},
            {"models", report_models(options, inventory)}};
}

} // namespace kvseq
