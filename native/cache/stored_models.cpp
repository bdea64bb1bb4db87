#include "cache/stored_models.h"

#include "cache/root.h"

namespace kvseq {
namespace {

std::string result_name(const Digest &key) { return "calibration:" + key.hex(); }
std::string result_time_name(const Digest &key) { return "calibrated_at:" + key.hex(); }

// Returns the raw chunks under each root.
std::map<Digest, std::vector<store::Row>> raw_chunks_by_root(store::Index &index) {
    std::vector<store::Row> chunks = index.raw_chunks();
    std::sort(chunks.begin(), chunks.end(), [](const store::Row &a, const store::Row &b) { return a.begin < b.begin; });
    std::map<Digest, Digest> roots; // of the chunks so far, which include each one's raw ancestors
    std::map<Digest, std::vector<store::Row>> by_root;
    for (const store::Row &chunk : chunks) {
        Digest root;
        if (const auto of_parent = roots.find(chunk.parent); of_parent != roots.end()) {
            root = of_parent->second;
        } else if (const store::Match path = store::path_to(index, chunk.id, chunk.end); path.length() > 0) {
            root = index.find(path.path.front().id).value().parent;
        }
        roots[chunk.id] = root;
        by_root[root].push_back(chunk);
    }
    return by_root;
}

StoredModel model_of(const store::Store &store, const Digest &key, const Json &root) {
    StoredModel model;
    model.profile_key = key;
    model.identity = root.at("identity");
    model.name = root.value("name", "");
    model.path = root.value("path", "");
    model.needs_checkpoints = root.value("checkpoints", false);
    model.last_result = static_cast<CalibrationResult>(std::clamp(store.number(result_name(key)), 0.0, 255.0));
    model.last_result_time = store.number(result_time_name(key));
    return model;
}

} // namespace

bool StoredModel::is_plain() const {
    for (const char *part : {"lora", "control_vector", "overrides", "metadata", "target"}) {
        if (identity.contains(part)) {
            return false;
        }
    }
    return !needs_checkpoints;
}

void StoredModel::record_result(const store::Store &store, CalibrationResult result) const {
    store::Visit visit;
    visit.set[result_name(profile_key)] = static_cast<double>(result);
    visit.set[result_time_name(profile_key)] = store.config().clock();
    store.record({visit});
}

std::vector<StoredModel> stored_models(const store::Store &store, AutoCalibrate allowed) {
    std::vector<store::Row> roots;
    std::map<Digest, std::vector<store::Row>> raw_chunks;
    store.query([&](store::Index &index) {
        roots = index.of_kind(store::Kind::root);
        raw_chunks = raw_chunks_by_root(index);
    });

    std::vector<StoredModel> models;
    for (const store::Row &row : roots) {
        const Json root = describe_root(store, row.id);
        if (!root.value("identity", Json()).is_object()) {
            continue;
        }
        const Digest key = Identity::profile_key_of(root.at("identity"));
        auto model = std::find_if(models.begin(), models.end(),
                                  [&](const StoredModel &other) { return other.profile_key == key; });
        if (model == models.end()) {
            model = models.insert(models.end(), model_of(store, key, root));
        }
        const std::vector<store::Row> &chunks = raw_chunks[row.id];
        model->raw_chunks.insert(model->raw_chunks.end(), chunks.begin(), chunks.end());
        const bool has_namespace = root.at("identity").contains("namespace");
        const bool is_allowed = allowed == AutoCalibrate::all || (allowed == AutoCalibrate::on && !has_namespace);
        if (is_allowed && !root.at("identity").contains("approximate")) {
            model->raw_chunks_to_fit_on.insert(model->raw_chunks_to_fit_on.end(), chunks.begin(), chunks.end());
        }
    }
    return models;
}

std::string describe_calibration(const StoredModel &model, const Profiles &profiles, AutoCalibrate allowed) {
    if (const std::optional<Path> profile = profiles.newest_file_for(model.profile_key)) {
        return ProfileOrigin::of(*profile).is_automatic ? "calibrated automatically" : "calibrated";
    }
    const std::string advice = "; `kvseq calibrate` makes its entries about five times smaller";
    if (!model.is_plain() || model.last_result == CalibrationResult::unsupported) {
        return "cannot be calibrated automatically" + advice;
    }
    if (allowed == AutoCalibrate::off) {
        return "automatic calibration is off" + advice;
    }
    if (model.last_result == CalibrationResult::failed) {
        return "automatic calibration failed its check, and is tried again after a day" + advice;
    }
    const size_t n_tokens = store::count_tokens(model.raw_chunks_to_fit_on);
    if (n_tokens < kTokensToCalibrate) {
        const bool has_others = model.raw_chunks.size() > model.raw_chunks_to_fit_on.size();
        return join("collecting text to calibrate on: ", n_tokens, " of about ", kTokensToCalibrate, " raw tokens",
                    has_others ? ", since salted and approximate ones do not count" : "");
    }
    return "will be calibrated by an idle host on mains power, or by `kvseq cache compact`, if its prompts are varied";
}

} // namespace kvseq
