#include "model/profiles.h"

#include "base/log.h"
#include "model/profile_file.h"

#include <algorithm>

namespace kvseq {
namespace {

constexpr size_t kKeyDigits = 16;

std::string key_part(const Digest &key) { return key.hex().substr(0, kKeyDigits) + "-"; }

} // namespace

std::optional<Digest> profile_id_of(const Path &path) {
    const std::string stem = path.stem().string();
    return path.extension() == ".gguf" && stem.size() > kKeyDigits ? Digest::parse(stem.substr(kKeyDigits + 1))
                                                                   : std::nullopt;
}

Profiles::Profiles(const Settings &settings)
    : folder_(settings.folder() / "profiles"), chosen_(settings.profile), device_(GgmlDevice::open(settings)) {}

std::vector<Path> Profiles::files() const {
    std::vector<std::pair<std::filesystem::file_time_type, Path>> dated;
    std::error_code ignored;
    for (const Path &path : list_folder(folder_)) {
        if (profile_id_of(path)) {
            dated.emplace_back(std::filesystem::last_write_time(path, ignored), path);
        }
    }
    std::sort(dated.rbegin(), dated.rend());
    std::vector<Path> paths(dated.size());
    std::transform(dated.begin(), dated.end(), paths.begin(), [](const auto &entry) { return entry.second; });
    return paths;
}

ProfilePointer Profiles::load(const Path &path) {
    const std::scoped_lock lock(mutex_);
    for (const auto &[known, profile] : loaded_) {
        if (known == path) {
            return profile;
        }
    }
    std::error_code unknown;
    const std::pair file(path, std::filesystem::last_write_time(path, unknown));
    if (const auto refusal = refused_.find(file); refusal != refused_.end()) {
        throw Error(refusal->second);
    }
    ProfilePointer profile;
    try {
        profile = read_profile(path, device_);
    } catch (const Error &error) {
        if (error.fault() == Fault::damaged || error.fault() == Fault::unsupported) {
            refused_.emplace(file, error);
        }
        throw;
    }
    if (path != chosen_ && profile_id_of(path) != profile->id) {
        throw Error(KVSEQ_ERR_PROFILE, join("profile ", path.string(), " is under another's name"), Fault::missing);
    }
    loaded_.insert(loaded_.begin(), {path, profile});
    loaded_.resize(std::min<size_t>(loaded_.size(), 3));
    return profile;
}

ProfilePointer Profiles::current(const std::vector<Digest> &keys) {
    const auto is_wanted = [&](const codec::Profile &profile) {
        return std::count(keys.begin(), keys.end(), profile.key);
    };
    if (!chosen_.empty()) {
        ProfilePointer profile = load(chosen_);
        if (!is_wanted(*profile)) {
            fail(KVSEQ_ERR_PROFILE, "profile ", chosen_.string(), " was not checked with these weights and settings; ",
                 "adopt it with `kvseq calibrate --profile`");
        }
        return profile;
    }
    std::vector<Path> candidates;
    try {
        candidates = files();
    } catch (const Error &error) {
        complain(folder_, error);
    }
    for (const Path &path : candidates) {
        const auto is_in_name = [&](const Digest &key) {
            return path.filename().string().rfind(key_part(key), 0) == 0;
        };
        if (std::none_of(keys.begin(), keys.end(), is_in_name)) {
            continue;
        }
        try {
            if (ProfilePointer profile = load(path); is_wanted(*profile)) {
                return profile;
            }
        } catch (const Error &error) {
            complain(path, error);
        }
    }
    return nullptr;
}

void Profiles::complain(const Path &path, const Error &error) {
    std::unique_lock lock(mutex_);
    const bool repeated = std::exchange(complained_of_, path) == path;
    lock.unlock();
    if (!repeated) {
        warn(error.what(), error.is_loss() ? "; run `kvseq calibrate` again" : "");
    }
}

ProfilePointer Profiles::by_id(const Digest &id) {
    if (!chosen_.empty()) {
        if (ProfilePointer profile = load(chosen_); profile->id == id) {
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
    const std::string side_information =
        chosen_.empty() ? "; give its file with --profile" : ", and " + chosen_.string() + " is another";
    throw Error(KVSEQ_ERR_PROFILE,
                join("profile ", id.hex(), " is missing: it is not in ", folder_.string(), side_information),
                Fault::missing);
}

std::optional<Error> Profiles::obstacle(const Digest &id) {
    try {
        by_id(id);
        return std::nullopt;
    } catch (const Error &error) {
        return error;
    }
}

void Profiles::import(View file, const Digest &id) const {
    const codec::Profile profile = parse_profile(file);
    require_sound(profile.id == id, "a profile is under another's name");
    constexpr std::chrono::hours kLongAgo(24 * 365 * 20);
    std::filesystem::last_write_time(write(file, profile.key),
                                     std::filesystem::file_time_type::clock::now() - kLongAgo);
}

Path Profiles::install(const codec::Profile &profile) const { return write(write_profile(profile), profile.key); }

Path Profiles::write(View file, const Digest &key) const {
    const Path path = folder_ / (key_part(key) + id_of_profile(file).hex() + ".gguf");
    real_files().make_folder(folder_.parent_path());
    real_files().make_folder(folder_);
    real_files().replace(path, {file}, true);
    real_files().sync(folder_);
    return path;
}

void suggest_calibration(const store::Store &store, const Digest &key) {
    const std::string said = "suggested:" + key.hex();
    try {
        if (store.number(said) == 0) {
            store.without_waiting().record({{{}, {}, {{said, 1}}}});
            note("this model has no profile; `kvseq calibrate -m MODEL` takes minutes, once, and makes its entries "
                 "about four times smaller");
        }
    } catch (const Error &) { // NOLINT(bugprone-empty-catch): advice is not worth a warning
    }
}

} // namespace kvseq
