// What codec::decode() passes to a method's decoder, beside the chunks.
#pragma once

#include "base/threads.h"
#include "codec/common/profile.h"
#include "codec/common/side_information.h"
#include "state/kv.h"

#include <atomic>

namespace kvseq::codec {

// The fields are the arguments of codec::decode().
struct DecodeJob {
    const Tokens &tokens;
    const state::Kv &out;
    const ProfileSource &profiles;
    Pool &pool;
    const SideInformation *side_information;
    const std::atomic<bool> *stop;
};

} // namespace kvseq::codec
