#include "admin/compact.h"

#include "admin/stats.h"
#include "base/log.h"
#include "cache/compaction.h"
#include "model/model_files.h"
#include "store/inventory.h"

namespace kvseq {
namespace {

// Returns whichever of the settings' file and the stored path has the model's weights.
std::optional<Path> find_model_file(const StoredModel &model, const Settings &settings, FileDigests &files) {
    for (const Path &path : {settings.model.path, model.path}) {
        try {
            if (!path.empty() && files.of(path).hex() == model.identity.value("weights", "")) {
                return path;
            }
        } catch (const Error &) { // NOLINT(bugprone-empty-catch): the caller says that the file is not there
        }
    }
    return std::nullopt;
}

void calibrate_models(CacheResources &resources, const Settings &settings, const Calibrator &calibrate, Pool &pool,
                      Progress &progress) {
    FileDigests files(resources.store);
    for (const StoredModel &model : stored_models(resources.store, settings.store.calibrates())) {
        if (model.raw_chunks_to_fit_on.empty() || !model.is_plain()) {
            continue;
        }
        if (const std::optional<Path> file = find_model_file(model, settings, files)) {
            try {
                calibrate(resources, {model, *file, /*is_last_chance=*/true}, pool, progress);
            } catch (const Error &error) {
                if (error.status() == KVSEQ_ERR_CANCELLED) {
                    throw;
                }
                warn("not calibrated: ", error.what());
            }
        } else if (!resources.profiles.newest_file_for(model.profile_key)) {
            note(model.name, " is not calibrated, since it is no longer at ", model.path.string(), "; -m names it");
        }
    }
}

} // namespace

Json compact_store(const Settings &settings, const Calibrator &calibrate, Progress progress) {
    if (!settings.model.path.empty()) {
        require_gguf(settings.model.path);
    }
    CacheResources resources(settings.store, settings.cache, settings.compute.n_threads);
    const store::Store &store = resources.store;
    Pool pool(resources.n_threads);
    const uint64_t bytes_before = store::take_inventory(store).usage;
    calibrate_models(resources, settings, calibrate, pool, progress);

    std::vector<store::Row> chunks;
    store.query([&](store::Index &index) { chunks = index.raw_chunks(); });
    const auto raw_bytes = static_cast<double>(store::RawTier::of(store).bytes());
    progress.plan(raw_bytes);
    progress.begin("compressing", raw_bytes);
    Compactor(resources, pool, resources.is_closed).compress(chunks, [&](uint64_t bytes) {
        progress.advance(static_cast<double>(bytes));
    });
    resources.profiles.remove_unneeded(store);

    const store::Inventory after = store::take_inventory(store);
    return {{"bytes_before", bytes_before},
            {"bytes", after.usage},
            {"hot_bytes", after.raw_tier_bytes},
            {"models", report_models(settings.store, after)}};
}

} // namespace kvseq
