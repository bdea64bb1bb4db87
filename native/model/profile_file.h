// A profile as a GGUF file. Its last 32 bytes are the tensor "id": the digest of all before them, and zeros.
#pragma once

#include "base/files.h"
#include "codec/common/profile.h"
#include "kernels/device.h"

namespace kvseq {

// Throws KVSEQ_ERR_PROFILE, naming the file.
std::shared_ptr<const codec::Profile> read_profile(const Path &path,
                                                   const std::shared_ptr<kernels::Device> &device = {});
// The result points into `file`. Throws KVSEQ_ERR_FORMAT.
codec::Profile parse_profile(View file, kernels::Device *device = nullptr);
Bytes write_profile(const codec::Profile &profile);

bool is_intact_profile(View file);
Digest id_of_profile(View file);

} // namespace kvseq
