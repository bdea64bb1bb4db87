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

// Returns 0 if the variable is not set.
uint64_t max_size_from_environment() {
    const std::string size = environment("KVSEQ_MAX_SIZE");
    if (size.empty()) {
        return 0;
    }
    try {
        return parse_max_size(size);
    } catch (const Error &error) {
        fail(KVSEQ_ERR_ARGUMENT, "KVSEQ_MAX_SIZE: ", error.what());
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

store::Store StoreOptions::open() const {
    store::Config config;
    config.directory = folder();
    config.max_bytes = max_bytes != 0 ? max_bytes : max_size_from_environment();
    config.hides_deltas = is_self_contained;
    config.is_warming = is_warming;
    return store::Store(config);
}

} // namespace kvseq
