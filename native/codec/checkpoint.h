// The rest of a state: all but the attention that keeps every position. At a lossy level a sliding window is coded as
// attention is. Anything else, such as recurrent state, is kept exactly, as bytes of unknown meaning.
#pragma once

#include "codec/codec.h"
#include "state/state.h"

namespace kvseq::codec {

// `window` was parsed from `bytes`, and has no `kv` if they hold none. `earlier` is empty, or the result for a prefix
// of the same tokens: the positions that it has are taken from it as they are, so that none is quantized twice.
Bytes encode_checkpoint(View bytes, const state::Parsed &window, const Tokens &tokens, const EncodeParams &whole,
                        View earlier, Pool &pool);
// Any bytes are safe to pass.
Buffer<uint8_t> decode_checkpoint(View coded, const Tokens &tokens, const ProfileSource &profiles,
                                  const state::Converter *converter, Pool &pool,
                                  const std::atomic<bool> *stop = nullptr);
// As check() does for a chunk.
void verify_checkpoint(View coded, const ProfileSource &profiles);

// The profile that it needs, or zero.
Digest profile_of_checkpoint(View coded);
bool is_lossless_checkpoint(View coded);

} // namespace kvseq::codec
