// The first half of a save: stores the attention KV that is not yet stored, as raw or compressed chunks.
#pragma once

#include "cache/record_writer.h"

namespace kvseq {

// The KV of `save.attention`, with its converter, or nothing if that is empty. Throws KVSEQ_ERR_LLAMA unless it reaches
// the end of the tokens.
std::optional<state::Kv> parse_attention(const Save &save, const StateFormat &format);

// Returns the first position that was not stored before, or UINT32_MAX if all were.
uint32_t save_chunks(RecordWriter &writer, Pool &pool);

} // namespace kvseq
