// A profile as a GGUF file: see docs/format.md. Its last 32 bytes are the tensor "id", which holds the digest of all
// the bytes before it, and then zeros.
#pragma once

#include "base/files.h"
#include "codec/common/profile.h"
#include "kernels/device.h"

namespace kvseq {

using ProfilePointer = std::shared_ptr<const codec::Profile>;

// The profile's large matrix products will run on `device`, if one is given. Throws KVSEQ_ERR_PROFILE.
ProfilePointer read_profile(const Path &path, const std::shared_ptr<kernels::Device> &device = {});
// The result points into `file`. Throws KVSEQ_ERR_FORMAT.
codec::Profile parse_profile(View file, kernels::Device *device = nullptr);
Bytes write_profile(const codec::Profile &profile);

// Profile::is_private and Profile::is_automatic() of a file, from its metadata alone.
struct ProfileOrigin {
    bool is_private = false;
    bool is_automatic = false;

    // Both are false if the file cannot be read.
    static ProfileOrigin of(const Path &path);
};

// Whether the file ends with the digest of its own content.
bool is_intact_profile(View file);
// The id that an intact file ends with.
Digest id_of_profile(View file);

} // namespace kvseq
