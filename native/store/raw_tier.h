// The raw tier: the chunks whose KV is not compressed yet. They are nodes of the same tries as all others.
//
// Compaction replaces a raw chunk's file with a compressed one of the same id. A compressed chunk is never predicted
// from a raw one, whose values would change when its own turn came: see Coding::independent.
#pragma once

#include "store/store.h"

#include <cstdint>
#include <vector>

namespace kvseq::store {

// How full the tier and the store are at one moment.
//
// While a chunk is being replaced, both of its files count against the cap. So as long as anything is raw, the store
// keeps as much free as the largest raw chunk takes.
class RawTier {
  public:
    RawTier(const Config &config, Index &index);
    // A store that does not exist yet has no room.
    static RawTier of(const Store &store);

    uint64_t bytes() const { return bytes_; }
    // The user's bound, or else a quarter of the cap. It is 0 after note_slow_disk().
    uint64_t max_bytes() const { return max_bytes_; }

    // Returns whether raw chunks of that size in all can be added now, with nothing evicted.
    bool has_room_for(uint64_t raw_bytes) const;
    // Returns whether they might be, once the other raw chunks are compressed.
    bool could_hold(uint64_t raw_bytes) const;
    // Returns whether raw chunks must be compressed first, if other records of that size are to evict nothing.
    bool is_in_the_way_of(uint64_t record_bytes) const;

  private:
    RawTier() = default;

    uint64_t bytes_ = 0;
    uint64_t largest_chunk_bytes_ = 0;
    uint64_t max_bytes_ = 0;
    uint64_t free_bytes_ = 0; // under the cap
};

// Returns the visit that turns the tier off for a day, for a disk that is slower to read raw chunks from than the codec
// is to decode them. The next restore after that measures the disk again.
Visit note_slow_disk(const Config &config);

// Returns the path among `raw_chunks` to compress first. Each of its chunks is the parent of the next.
//
// It starts at the chunk that was used longest ago, where the use of a descendant counts as a use too. All uses before
// the time `cold_before` count as equal, so that such chunks are taken from the root down, which compresses best.
std::vector<Row> coldest_path(std::vector<Row> raw_chunks, double cold_before);

// Returns when each of `raw_chunks`, or one of its descendants among them, was last used.
std::map<Digest, double> last_uses(std::vector<Row> raw_chunks);

// Puts compressed chunks in place of the raw ones that have their ids, in order. It stops at one that has been
// compressed, shortened or removed meanwhile, since the next may be predicted from it.
void replace_raw_chunks(const Store &store, const std::vector<Record> &compressed);

size_t count_tokens(const std::vector<Row> &chunks);

// Returns a number that rises whenever a chunk is replaced.
uint64_t count_compactions(Index &index);

} // namespace kvseq::store
