// Reads the chunks along a path from the store, in the form that the codec takes them.
#pragma once

#include "cache/resources.h"
#include "engine/engine.h"

namespace kvseq {

struct LoadedChunks {
    std::vector<store::Record> records;
    // One for each record, into which it points. The codec cannot read those of raw records.
    std::vector<codec::ChunkView> chunks;

    // One past the last position that the chunks hold; 0 if there are none.
    size_t end() const { return chunks.empty() ? 0 : chunks.back().begin + chunks.back().used; }
    // Where the chunk begins that holds `position`.
    size_t start_of(size_t position) const;
};

// Loads what it takes to decode a range of a path: the range's chunks, those before it from which they are predicted,
// and the references of any deltas. It stops short at a record that cannot be read.
LoadedChunks load_chunks(const store::Store &store, const store::Match &path, Range range);

// The chunks from which new ones at the end of a path are predicted. There are none at the start of a segment, or after
// a raw chunk. Returns nothing if they cannot be read.
std::optional<LoadedChunks> load_history(const store::Store &store, const store::Match &path);

// Returns the coding of a new chunk, given whether load_history() gave it any to be predicted from.
store::Coding coding_of(const codec::EncodedChunk &chunk, bool has_history);

// Loads a path, from position `first` on, for deltas to be coded against. Returns null unless all of that can be read,
// and holds no delta or raw chunk itself.
std::shared_ptr<const codec::DeltaReference> load_delta_reference(const store::Store &store, const store::Match &path,
                                                                  uint32_t first);

// For when a range has failed to decode: checks the records that it needs one at a time, which has a damaged one
// removed. Returns whether they all passed.
bool check_chunks(CacheResources &resources, const store::Match &path, Range range);

} // namespace kvseq
