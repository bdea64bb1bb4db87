#include "options/store_options.h"

#include "options/parse.h"

namespace kvseq {
namespace {

uint64_t parse_max_size(const std::string &text) {
    constexpr uint64_t kEmptyStoreKiB = 40;
    constexpr uint64_t kOneEntryKiB = 100;
    const uint64_t bytes = parse_size(text);
    if (bytes < kEmptyStoreKiB * 1024) {
        fail(KVSEQ_ERR_ARGUMENT, "a cap of '", text, "' is less than the store's index takes by itself; give at least ",
             kOneEntryKiB, " KiB");
    }
    return bytes;
}

uint64_t parse_hot_size(const std::string &text) {
    try {
        return is_zero_size(text) ? 0 : parse_size(text);
    } catch (const Error &) {
        fail(KVSEQ_ERR_ARGUMENT, "hot-size must be 0 or a size such as 500M, 20G or 1.5 GiB, not '", text, "'");
    }
}

AutoCalibrate parse_auto_calibrate(const std::string &text) {
    if (text == "all") {
        return AutoCalibrate::all;
    }
    try {
        return parse_switch("auto-calibrate", text).value_or(true) ? AutoCalibrate::on : AutoCalibrate::off;
    } catch (const Error &) {
        fail(KVSEQ_ERR_ARGUMENT, "auto-calibrate must be on, off or all, not '", text, "'");
    }
}

// Returns nothing if the variable is not set.
template <class T> std::optional<T> from_environment(const char *name, T (*parse)(const std::string &)) {
    const std::string text = environment(name);
    if (text.empty()) {
        return std::nullopt;
    }
    try {
        return parse(text);
    } catch (const Error &error) {
        fail(KVSEQ_ERR_ARGUMENT, name, ": ", error.what());
    }
}

Path default_folder() {
    const Path home = environment("HOME");
#ifdef __APPLE__
    const Path caches = home / "Library/Caches";
#else
    const Path xdg = environment("XDG_CACHE_HOME");
    const Path caches = xdg.is_absolute() ? xdg : home / ".cache";
#endif
    if (!caches.is_absolute()) {
        fail(KVSEQ_ERR_ARGUMENT, "there is no home folder to keep the cache in: set KVSEQ_DIR");
    }
    return caches / "kvseq";
}

} // namespace

bool StoreOptions::set(const std::string &name, const std::string &value) {
    if (name == "directory") {
        directory = parse_path(name, value);
    } else if (name == "max-size") {
        max_bytes = parse_max_size(value);
    } else if (name == "hot-size") {
        max_raw_bytes = parse_hot_size(value);
    } else if (name == "auto-calibrate") {
        auto_calibrate = parse_auto_calibrate(value);
    } else if (name == "publish-profile") {
        publishes_profile = parse_switch(name, value).value_or(false);
    } else if (name == "profile") {
        profile = parse_path(name, value);
    } else if (name == "shared") {
        if (value.find("://") != std::string::npos) {
            fail(KVSEQ_ERR_ARGUMENT, "shared takes a folder here; for a URL, use `python -m pykvseq push` or `pull`");
        }
        shared = store::remote_folder(parse_path(name, value));
    } else if (name == "shared-timeout") {
        shared_timeout = parse_number(name, value, 0.001, 1e6);
    } else {
        return false;
    }
    return true;
}

Path StoreOptions::folder() const {
    Path chosen = directory;
    if (chosen.empty()) {
        chosen = environment("KVSEQ_DIR");
    }
    if (chosen.empty()) {
        chosen = default_folder();
    }
    chosen = std::filesystem::absolute(chosen); // a host may change its working folder later
    const bool ends_with_slash = !chosen.has_filename();
    return ends_with_slash ? chosen.parent_path() : chosen;
}

AutoCalibrate StoreOptions::calibrates() const {
    if (auto_calibrate) {
        return *auto_calibrate;
    }
    return from_environment("KVSEQ_AUTO_CALIBRATE", parse_auto_calibrate).value_or(AutoCalibrate::on);
}

store::Store StoreOptions::open() const {
    calibrates(); // throws now, rather than in the background
    store::Config config;
    config.directory = folder();
    config.max_bytes = max_bytes != 0 ? max_bytes : from_environment("KVSEQ_MAX_SIZE", parse_max_size).value_or(0);
    config.max_raw_bytes = max_raw_bytes ? max_raw_bytes : from_environment("KVSEQ_HOT_SIZE", parse_hot_size);
    config.hides_deltas = is_self_contained;
    config.is_warming = is_warming;
    return store::Store(config);
}

} // namespace kvseq
