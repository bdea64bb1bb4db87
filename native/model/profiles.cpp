#include "model/profiles.h"

#include "base/log.h"

#include <algorithm>

namespace kvseq {
namespace {

constexpr size_t kKeyDigits = 16;
// A target's profile, its profile for the draft predictor, and the draft model's own.
constexpr size_t kMaxLoadedProfiles = 3;

std::string file_name_prefix(const Digest &key) { return key.hex().substr(0, kKeyDigits) + "-"; }

bool is_named_for_any(const Path &path, const std::vector<Digest> &keys) {
    const std::string name = path.filename().string();
    return std::any_of(keys.begin(), keys.end(),
                       [&](const Digest &key) { return name.rfind(file_name_prefix(key), 0) == 0; });
}

bool was_checked_for_any(const codec::Profile &profile, const std::vector<Digest> &keys) {
    return std::find(keys.begin(), keys.end(), profile.key) != keys.end();
}

// An empty file of this name says that a .kvsq file needs the profile.
Path keep_marker_of(Path profile) { return profile.replace_extension(".keep"); }

} // namespace

std::optional<Digest> profile_id_of(const Path &path) {
    const std::string stem = path.stem().string();
    if (path.extension() != ".gguf" || stem.size() <= kKeyDigits) {
        return std::nullopt;
    }
    return Digest::parse(stem.substr(kKeyDigits + 1));
}

Profiles::Profiles(const StoreOptions &options, std::shared_ptr<kernels::Device> device)
    : folder_(options.folder() / "profiles"), named_file_(options.profile),
      hides_private_(options.hides_private_profiles()), device_(std::move(device)) {}

// The first release deletes any profile in `folder_` that it cannot read, and looks in no folder below.
Path Profiles::folder_for(uint32_t version) const { return version == 1 ? folder_ : folder_ / std::to_string(version); }

std::vector<Path> Profiles::files() const {
    std::vector<std::pair<std::filesystem::file_time_type, Path>> dated;
    for (uint32_t version = 1; version <= codec::kNewestProfileVersion; ++version) {
        for (const Path &path : list_folder(folder_for(version))) {
            if (profile_id_of(path)) {
                dated.emplace_back(modified_at(path), path);
            }
        }
    }
    std::sort(dated.begin(), dated.end(), std::greater<>());
    std::vector<Path> paths;
    for (const auto &[time, path] : dated) {
        paths.push_back(path);
    }
    return paths;
}

ProfilePointer Profiles::load(const Path &path) {
    const std::scoped_lock lock(mutex_);
    for (const Loaded &loaded : loaded_) {
        if (loaded.path == path) {
            return loaded.profile;
        }
    }
    const FileVersion version(path, modified_at(path));
    if (const auto refusal = refused_.find(version); refusal != refused_.end()) {
        throw Error(refusal->second);
    }

    ProfilePointer profile;
    try {
        profile = read_profile(path, device_);
    } catch (const Error &error) {
        if (error.fault() == Fault::damaged || error.fault() == Fault::unsupported) {
            refused_.emplace(version, error);
        }
        throw;
    }
    if (path != named_file_ && profile_id_of(path) != profile->id) {
        throw Error(KVSEQ_ERR_PROFILE,
                    join("profile ", path.string(), " does not have the id that its file name gives"), Fault::missing);
    }
    loaded_.insert(loaded_.begin(), {path, profile});
    if (loaded_.size() > kMaxLoadedProfiles) {
        loaded_.pop_back();
    }
    return profile;
}

ProfilePointer Profiles::current(const std::vector<Digest> &keys) {
    if (named_file_.empty()) {
        return newest_in_folder(keys);
    }
    ProfilePointer profile = load(named_file_);
    if (!was_checked_for_any(*profile, keys)) {
        fail(KVSEQ_ERR_PROFILE, "profile ", named_file_.string(), " was not checked with these weights and settings; ",
             "adopt it with `kvseq calibrate --profile`");
    }
    return profile;
}

ProfilePointer Profiles::current_for_file(const std::vector<Digest> &keys) {
    ProfilePointer profile = current(keys);
    if (profile && profile->is_automatic()) {
        const Path marker = keep_marker_of(named_file_.empty() ? path_of(profile->id) : named_file_);
        try {
            real_files().write(marker, {});
        } catch (const Error &) { // NOLINT(bugprone-empty-catch): nothing is removed from a folder that is read-only
        }
    }
    return profile;
}

ProfilePointer Profiles::newest_in_folder(const std::vector<Digest> &keys) {
    std::vector<Path> paths;
    try {
        paths = files();
    } catch (const Error &error) {
        warn_once(folder_, error);
    }
    for (const Path &path : paths) {
        if (!is_named_for_any(path, keys)) {
            continue;
        }
        try {
            ProfilePointer profile = load(path);
            if (was_checked_for_any(*profile, keys) && !(hides_private_ && profile->is_private)) {
                return profile;
            }
        } catch (const Error &error) {
            warn_once(path, error);
        }
    }
    return nullptr;
}

std::optional<Path> Profiles::newest_file_for(const Digest &key) const {
    for (const Path &path : files()) {
        if (is_named_for_any(path, {key})) {
            return path;
        }
    }
    return std::nullopt;
}

std::set<Digest> Profiles::hidden_ids() const {
    std::set<Digest> ids;
    if (hides_private_) {
        for (const Path &path : files()) {
            if (ProfileOrigin::of(path).is_private) {
                ids.insert(*profile_id_of(path));
            }
        }
    }
    return ids;
}

void Profiles::warn_once(const Path &path, const Error &error) {
    {
        const std::scoped_lock lock(mutex_);
        if (last_warned_of_ == path) {
            return;
        }
        last_warned_of_ = path;
    }
    warn(error.what(), error.is_loss() ? "; run `kvseq calibrate` again" : "");
}

ProfilePointer Profiles::by_id(const Digest &id) {
    if (!named_file_.empty()) {
        ProfilePointer profile = load(named_file_);
        if (profile->id == id) {
            return profile;
        }
    }
    return load(path_of(id));
}

Path Profiles::path_of(const Digest &id) const {
    for (const Path &path : files()) {
        if (profile_id_of(path) == id) {
            return path;
        }
    }
    const std::string advice =
        named_file_.empty() ? "; give its file with --profile" : ", and " + named_file_.string() + " is another";
    throw Error(KVSEQ_ERR_PROFILE, join("profile ", id.hex(), " is missing: it is not in ", folder_.string(), advice),
                Fault::missing);
}

std::optional<Error> Profiles::load_error(const Digest &id) {
    try {
        by_id(id);
        return std::nullopt;
    } catch (const Error &error) {
        return error;
    }
}

Path Profiles::install(const codec::Profile &profile) const { return write(write_profile(profile), profile); }

void Profiles::import(View file, const Digest &id) const {
    const codec::Profile profile = parse_profile(file);
    require_valid(profile.id == id, "a profile does not have the id that its name gives");
    const Path path = write(file, profile);
    // The newest file is the current one, so this is dated before any that the user has made.
    constexpr std::chrono::hours kTwentyYears(24 * 365 * 20);
    std::filesystem::last_write_time(path, std::filesystem::file_time_type::clock::now() - kTwentyYears);
}

void Profiles::remove_unneeded(const store::Store &store) const {
    std::vector<Path> replaced;
    std::set<std::string> newer_keys;
    for (const Path &path : files()) {
        const bool is_newest = newer_keys.insert(path.filename().string().substr(0, kKeyDigits)).second;
        if (!is_newest && is_missing(keep_marker_of(path)) && ProfileOrigin::of(path).is_automatic) {
            replaced.push_back(path);
        }
    }
    if (replaced.empty()) {
        return;
    }
    std::set<Digest> needed;
    store.query([&](store::Index &index) {
        for (const store::Row &row : index.all()) {
            needed.insert(row.profile);
        }
    });
    for (const Path &path : replaced) {
        if (needed.count(*profile_id_of(path)) == 0) {
            real_files().remove(path);
        }
    }
}

Path Profiles::write(View file, const codec::Profile &profile) const {
    const Path folder = folder_for(profile.version);
    const Path path = folder / (file_name_prefix(profile.key) + id_of_profile(file).hex() + ".gguf");
    for (const Path &each : {folder_.parent_path(), folder_, folder}) {
        real_files().make_folder(each);
    }
    real_files().replace(path, {file}, /*durable=*/true);
    real_files().sync(folder);
    real_files().sync(folder_);
    return path;
}

void use_profile(codec::EncodeParams &params, ProfilePointer profile, std::optional<double> kl) {
    if (!profile) {
        if (kl) {
            fail(KVSEQ_ERR_PROFILE, "aiming at a KL needs a profile: run `kvseq calibrate -m MODEL` first");
        }
    } else if (kl) {
        params.step = profile->fidelity.step_for(*kl);
    } else if (params.level == Level::high) {
        params.step = profile->fidelity.high_step;
    } else {
        params.step = profile->fidelity.compact_step;
    }
    params.profile = std::move(profile);
}

void suggest_calibration(const store::Store &store, const Digest &profile_key) {
    const std::string was_suggested = "suggested:" + profile_key.hex();
    try {
        if (store.number(was_suggested) != 0) {
            return;
        }
        store::Visit visit;
        visit.set[was_suggested] = 1;
        store.without_waiting().record({visit});
        note("this model has no profile; `kvseq calibrate -m MODEL` takes minutes, once, and makes its entries "
             "about five times smaller");
    } catch (const Error &) { // NOLINT(bugprone-empty-catch): advice is not worth a warning
    }
}

} // namespace kvseq
