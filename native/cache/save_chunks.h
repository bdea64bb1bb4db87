// The first half of a save: stores the attention KV that is not yet stored, as raw or compressed chunks.
#pragma once

#include "cache/record_writer.h"

namespace kvseq {

// Returns the first position that was not stored before, or UINT32_MAX if all were.
uint32_t save_chunks(RecordWriter &writer, Pool &pool);

} // namespace kvseq
