#include "session/idle_work.h"

#include "base/power.h"
#include "cache/compaction.h"

namespace kvseq {
namespace {

// A chunk is cold once neither it nor a descendant has been used for this long.
constexpr double kColdSeconds = 3600;
// An idle host empties the tier down to this share, so that the next saves need not wait for room.
constexpr double kIdleShareOfTier = 0.75;

int has_mains_power(const char * /*phase*/, double /*fraction*/, void * /*user*/) { return is_on_battery() ? 0 : 1; }

} // namespace

void IdleWork::operator()() const {
    lower_thread_priority();
    while (activity->wait_for_work()) {
        try_now("not compressed: ", [&] { work(); });
    }
}

// Work that is stopped, or that another process is doing, is only put off. Any other failure is a warning.
void IdleWork::try_now(const char *warning, const std::function<void()> &task) const {
    try {
        task();
    } catch (const std::exception &error) {
        const auto *own_error = dynamic_cast<const Error *>(&error);
        const bool is_put_off =
            own_error && (own_error->status() == KVSEQ_ERR_CANCELLED || own_error->status() == KVSEQ_ERR_BUSY);
        if (!is_put_off && !resources->is_closed) {
            resources->store.warn_once(join(warning, error.what()));
        }
    }
}

void IdleWork::work() const {
    const store::Store store = resources->store.until(resources->is_closed);
    Pool pool(resources->n_threads, [&] { activity->pause_while_busy(); });
    const Compactor compactor(*resources, pool, resources->is_closed);
    for (const StoredModel &model : stored_models(store, resources->store_options.calibrates())) {
        calibrate(model, pool);
        compactor.compress(cold_chunks(model));
    }
    compactor.compress_until([](const store::RawTier &tier) {
        return static_cast<double>(tier.bytes()) <= kIdleShareOfTier * static_cast<double>(tier.max_bytes());
    });
    resources->profiles.remove_unneeded(store);
}

void IdleWork::calibrate(const StoredModel &model, Pool &pool) const {
    if (calibrator && model.identity.value("weights", "") == weights.hex() && !is_on_battery()) {
        Progress progress(has_mains_power);
        try_now("not calibrated: ", [&] { calibrator(*resources, {model, model_file}, pool, progress); });
    }
}

// Without a profile, a lossy chunk stays raw for as long as there is room. It may be needed to calibrate on, and will
// then be several times smaller.
std::vector<store::Row> IdleWork::cold_chunks(const StoredModel &model) const {
    const bool has_profile = resources->profiles.newest_file_for(model.profile_key).has_value();
    const double cold_before = resources->store.config().clock() - kColdSeconds;
    const std::map<Digest, double> last_uses = store::last_uses(model.raw_chunks);
    std::vector<store::Row> cold;
    for (const store::Row &chunk : model.raw_chunks) {
        if (last_uses.at(chunk.id) < cold_before && (has_profile || chunk.level == Level::lossless)) {
            cold.push_back(chunk);
        }
    }
    return cold;
}

} // namespace kvseq
