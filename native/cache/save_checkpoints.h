// The second half of a save: stores or defers its checkpoints, which hang from its chunks, and thins out older ones.
#pragma once

#include "cache/record_writer.h"

namespace kvseq {

// `first_new_position` is what save_chunks() returned.
void save_checkpoints(RecordWriter &writer, uint32_t first_new_position, Pool &pool);

} // namespace kvseq
