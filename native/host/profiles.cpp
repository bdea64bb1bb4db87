#include "host/profiles.h"

#include "base/log.h"
#include "host/profile_file.h"

#include <algorithm>

namespace kvseq::host {
namespace {

constexpr size_t kKeyDigits = 16;

std::string key_part(const Digest &key) { return key.hex().substr(0, kKeyDigits) + "-"; }

std::optional<Digest> id_of(const Path &path) {
    const std::string stem = path.stem().string();
    return path.extension() == ".gguf" && stem.size() > kKeyDigits ? Digest::parse(stem.substr(kKeyDigits + 1))
                                                                   : std::nullopt;
}

} // namespace

Profiles::Profiles(const Settings &settings)
    : folder_(settings.folder() / "profiles"), chosen_(settings.profile), device_(GgmlDevice::open(settings)) {}

std::vector<Path> Profiles::files() const {
    std::vector<std::pair<std::filesystem::file_time_type, Path>> dated;
    std::error_code ignored;
    for (const Path &path : is_present(folder_) ? list_folder(folder_) : std::vector<Path>()) {
        if (id_of(path)) {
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
    ProfilePointer profile = read_profile(path, device_);
    if (path != chosen_ && id_of(path) != profile->id) {
        fail(KVSEQ_ERR_PROFILE, "profile ", path.string(), " is under another's name");
    }
    loaded_.insert(loaded_.begin(), {path, profile});
    loaded_.resize(std::min<size_t>(loaded_.size(), 3));
    return profile;
}

ProfilePointer Profiles::current(const Digest &key) {
    if (!chosen_.empty()) {
        ProfilePointer profile = load(chosen_);
        if (profile->key != key) {
            fail(KVSEQ_ERR_PROFILE, "profile ", chosen_.string(), " was not checked with these weights and settings; ",
                 "adopt it with `kvseq calibrate --profile`");
        }
        return profile;
    }
    for (const Path &path : files()) {
        if (path.filename().string().rfind(key_part(key), 0) != 0) {
            continue;
        }
        try {
            if (ProfilePointer profile = load(path); profile->key == key) {
                return profile;
            }
        } catch (const Error &error) {
            std::unique_lock lock(mutex_);
            const bool repeated = std::exchange(complained_of_, path) == path;
            lock.unlock();
            if (!repeated) {
                warn(error.what(), "; run `kvseq calibrate` again");
            }
        }
    }
    return nullptr;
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
        if (id_of(path) == id) {
            return path;
        }
    }
    fail(KVSEQ_ERR_PROFILE, "profile ", id.hex(), " is missing: it is not in ", folder_.string(),
         chosen_.empty() ? "; give its file with --profile" : ", and " + chosen_.string() + " is another");
}

bool Profiles::has(const Digest &id) {
    try {
        by_id(id);
        return true;
    } catch (const Error &) {
        return false;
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
            store.record({{{}, {}, {{said, 1}}}});
            note("this model has no profile; `kvseq calibrate -m MODEL` takes minutes, once, and makes its entries "
                 "about four times smaller");
        }
    } catch (const Error &) { // NOLINT(bugprone-empty-catch): advice is not worth a warning
    }
}

} // namespace kvseq::host
