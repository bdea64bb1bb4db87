// The folder of profiles. A file is named KEY-ID.gguf: KEY says what it was checked for, and ID is the
// digest of its content, by which entries name it.
#pragma once

#include "codec/codec.h"
#include "llama/device.h"

namespace kvseq {

using ProfilePointer = std::shared_ptr<const codec::Profile>;

// Looks in the folder on every call, so a running cache sees a new profile. Threads may share one.
class Profiles {
  public:
    explicit Profiles(const Settings &settings);

    const Path &folder() const { return folder_; }
    // Where these profiles' products run; null for the CPU.
    const std::shared_ptr<GgmlDevice> &device() const { return device_; }
    // Newest first.
    std::vector<Path> files() const;

    // The settings' own file, or else the newest for any of `keys`, or else null. Warns of those it cannot use.
    ProfilePointer current(const std::vector<Digest> &keys);
    // These two throw KVSEQ_ERR_PROFILE.
    ProfilePointer by_id(const Digest &id);
    Path path_of(const Digest &id) const;
    // What by_id() would throw.
    std::optional<Error> obstacle(const Digest &id);
    codec::ProfileSource source() {
        return [this](const Digest &id) { return by_id(id); };
    }

    // Another store's file. It serves its entries, and is current only while there is no other.
    void import(View file, const Digest &id) const;
    Path install(const codec::Profile &profile) const;

  private:
    Path write(View file, const Digest &key) const;
    ProfilePointer load(const Path &path);
    void complain(const Path &path, const Error &error);

    Path folder_, chosen_;
    std::shared_ptr<GgmlDevice> device_;
    std::mutex mutex_;
    std::vector<std::pair<Path, ProfilePointer>> loaded_; // the last three: a target's two, and its draft's
    // Files that were read and refused, which are not read again until they change.
    std::map<std::pair<Path, std::filesystem::file_time_type>, Error> refused_;
    Path complained_of_;
};

// The id in a profile's file name.
std::optional<Digest> profile_id_of(const Path &path);

// Says what calibrating would gain, once for each model in a store.
void suggest_calibration(const store::Store &store, const Digest &key);

} // namespace kvseq
