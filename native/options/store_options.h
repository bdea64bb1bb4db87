// Where entries and profiles are kept, and how much room they get.
#pragma once

#include "store/remote.h"
#include "store/store.h"

namespace kvseq {

// Which stored prompts a profile may be fitted on, without being asked for.
enum class AutoCalibrate : uint8_t {
    off,
    on,  // those that have no namespace
    all, // the others too
};

struct StoreOptions {
    Path directory;         // empty for the default: see folder()
    uint64_t max_bytes = 0; // 0 for the default
    std::optional<uint64_t> max_raw_bytes;
    std::optional<AutoCalibrate> auto_calibrate;
    Path profile; // a file to use in place of the folder's current profile; may be empty

    std::shared_ptr<const store::Remote> shared; // may be null
    std::optional<double> shared_timeout;        // in seconds

    // For a prompt that is to be published: its chunks must not be coded against another entry or a draft model's KV.
    bool is_self_contained = false;
    // The user allows a private profile to be published.
    bool publishes_profile = false;
    // The user asked for these very prompts to be stored, so they may evict others: see store/admission.h.
    bool is_warming = false;

    // Returns false if `name` is none of these options. Throws KVSEQ_ERR_ARGUMENT for a bad value.
    bool set(const std::string &name, const std::string &value);

    // An absolute path: `directory`, or else KVSEQ_DIR, or else one in the platform's cache folder.
    Path folder() const;
    // `auto_calibrate`, or else KVSEQ_AUTO_CALIBRATE, or else `on`.
    AutoCalibrate calibrates() const;
    // Whether private profiles, and the entries that need them, count as absent.
    bool hides_private_profiles() const { return is_self_contained && !publishes_profile; }
    // Touches no file. Throws KVSEQ_ERR_ARGUMENT if one of the environment's settings is unusable.
    store::Store open() const;
};

} // namespace kvseq
