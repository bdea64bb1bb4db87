// The folder of profiles. A file there is named KEY-ID.gguf. KEY is the start of the Identity::profile_key() that the
// profile was checked for. ID is the digest of its content, by which entries name it.
#pragma once

#include "codec/codec.h"
#include "model/profile_file.h"
#include "options/store_options.h"

#include <map>
#include <mutex>
#include <set>

namespace kvseq {

// Looks in the folder on every call, so that a running cache sees a new profile. Threads may share one.
class Profiles {
  public:
    // The profiles' large matrix products will run on `device`, if one is given.
    explicit Profiles(const StoreOptions &options, std::shared_ptr<kernels::Device> device = {});

    const Path &folder() const { return folder_; }
    // The newest first.
    std::vector<Path> files() const;

    // The profile to encode with: the file that the options name, or else the newest for any of `keys`, or else null.
    // Throws KVSEQ_ERR_PROFILE if the named file is unusable, and only warns of unusable ones in the folder.
    ProfilePointer current(const std::vector<Digest> &keys);
    // The same, for a .kvsq file. That may be needed at any time, so remove_unneeded() will leave the profile.
    ProfilePointer current_for_file(const std::vector<Digest> &keys);
    // The same, whatever file the options name.
    ProfilePointer newest_in_folder(const std::vector<Digest> &keys);
    // This goes by the files' names, and reads none.
    std::optional<Path> newest_file_for(const Digest &key) const;
    // The private profiles, if the options hide them.
    std::set<Digest> hidden_ids() const;

    // The profile that an entry was encoded with. These two throw KVSEQ_ERR_PROFILE.
    ProfilePointer by_id(const Digest &id);
    Path path_of(const Digest &id) const;
    // The error that by_id() would throw, if any.
    std::optional<Error> load_error(const Digest &id);
    // by_id(), as the decoder takes it. The result borrows this object.
    codec::ProfileSource source() {
        return [this](const Digest &id) { return by_id(id); };
    }

    // Adds a new profile, which becomes the current one for its key, and returns its path.
    Path install(const codec::Profile &profile) const;
    // Adds another store's profile. It decodes that store's entries, but is current only while there is no other.
    void import(View file, const Digest &id) const;

    // Removes the automatic profiles that a newer one has replaced, unless an entry of the store needs them.
    void remove_unneeded(const store::Store &store) const;

  private:
    struct Loaded {
        Path path;
        ProfilePointer profile;
    };
    using FileVersion = std::pair<Path, std::filesystem::file_time_type>;

    ProfilePointer load(const Path &path);
    Path folder_for(uint32_t version) const;
    Path write(View file, const codec::Profile &profile) const;
    void warn_once(const Path &path, const Error &error);

    const Path folder_;
    const Path named_file_; // may be empty
    const bool hides_private_;
    const std::shared_ptr<kernels::Device> device_;

    std::mutex mutex_;
    std::vector<Loaded> loaded_;           // the last loaded first
    std::map<FileVersion, Error> refused_; // so that a bad file is not read again until it changes
    Path last_warned_of_;
};

// The id in a profile's file name; nothing for any other name.
std::optional<Digest> profile_id_of(const Path &path);

// Has the encoder use `profile`, with its step for `params.level`, or for the target `kl` if that is given.
// `profile` may be null, but then a `kl` is KVSEQ_ERR_PROFILE.
void use_profile(codec::EncodeParams &params, ProfilePointer profile, std::optional<double> kl = {});

// Tells the user what calibrating would gain, once for each model in a store.
void suggest_calibration(const store::Store &store, const Digest &profile_key);

} // namespace kvseq
