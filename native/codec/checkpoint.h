// Codes a checkpoint: the part of a state that cannot be cut by position, which is all but the attention cache that
// keeps every position. At a lossy level, a sliding window is coded as that cache is. Anything else, such as recurrent
// state, is kept exactly, as opaque bytes.
#pragma once

#include "codec/codec.h"
#include "state/state.h"

#include <atomic>

namespace kvseq::codec {

// `window` was parsed from `bytes`, and has no `kv` if they hold no sliding window. `sequence_params` are those of the
// sequence's own chunks. `earlier` is empty, or the checkpoint of a prefix of the same tokens. The positions that it
// has are then copied from it, so that none is quantized twice.
Bytes encode_checkpoint(View bytes, const state::Parsed &window, const Tokens &tokens,
                        const EncodeParams &sequence_params, View earlier, Pool &pool);

// Any bytes are safe to pass. Throws KVSEQ_ERR_CANCELLED soon after `*stop` becomes true.
Buffer<uint8_t> decode_checkpoint(View coded, const Tokens &tokens, const ProfileSource &profiles,
                                  const state::Converter *converter, Pool &pool,
                                  const std::atomic<bool> *stop = nullptr);

// Throws unless all of the checkpoint's streams decode.
void verify_checkpoint(View coded, const ProfileSource &profiles);

// Gives the id of the profile that the checkpoint needs, or zero.
Digest profile_of_checkpoint(View coded);
bool is_lossless_checkpoint(View coded);

} // namespace kvseq::codec
