#include "codec/common/alignment.h"

#include "base/digest.h"
#include "codec/common/chunk.h"

#include <algorithm>
#include <set>
#include <unordered_map>

namespace kvseq::codec {
namespace {

// As in rsync, the base is indexed by the hashes of its blocks, and every position of the prompt is looked up.
constexpr size_t kBlockTokens = 16;
// The base is indexed this far on either side of the range.
constexpr size_t kSearchDistance = 4096;
// Repetitive text suggests very many shifts, and each one costs a pass over the chunk.
constexpr size_t kMaxCandidates = 64;
// A delta makes every restore decode its base, so a chunk needs this many reference rows, and a quarter of its rows.
constexpr size_t kMinReferenceRows = 32;
constexpr size_t kMaxMissedChunks = 2;

// From the hash of a block of the base to the block's first position.
using BlockIndex = std::unordered_multimap<uint64_t, size_t>;

uint64_t hash_block(const Tokens &tokens, size_t position) {
    return checksum(View(&tokens[position], kBlockTokens * sizeof(int32_t)));
}

BlockIndex index_blocks(const Tokens &base, size_t begin, size_t end) {
    const size_t first = begin - std::min(begin, kSearchDistance);
    const size_t last = std::min(base.size(), end + kSearchDistance);
    BlockIndex index;
    for (size_t position = first; position + kBlockTokens <= last; position += kBlockTokens) {
        index.emplace(hash_block(base, position), position);
    }
    return index;
}

// The shifts at which a block that starts in the chunk occurs in the base, and the previous chunk's.
std::set<int32_t> candidate_shifts(const Tokens &tokens, const ChunkRange &chunk, const BlockIndex &index,
                                   int32_t previous_shift) {
    std::set<int32_t> shifts{previous_shift};
    for (size_t position = chunk.begin; position < chunk.used_end(); ++position) {
        if (position + kBlockTokens > tokens.size()) {
            break;
        }
        const auto [first_hit, last_hit] = index.equal_range(hash_block(tokens, position));
        for (auto hit = first_hit; hit != last_hit && shifts.size() < kMaxCandidates; ++hit) {
            shifts.insert(static_cast<int32_t>(hit->second - position));
        }
    }
    return shifts;
}

size_t count_reference_rows(const Tokens &tokens, const ChunkRange &chunk, const Tokens &base, int32_t shift) {
    size_t count = 0;
    for (size_t position = chunk.begin; position < chunk.used_end(); ++position) {
        if (has_reference_row(tokens, position, base, shift)) {
            ++count;
        }
    }
    return count;
}

// The candidate that gives the chunk the most reference rows, if that is enough of them.
std::optional<int32_t> best_shift(const Tokens &tokens, const ChunkRange &chunk, const Tokens &base,
                                  const std::set<int32_t> &candidates) {
    std::optional<int32_t> best;
    size_t rows_needed = std::max<size_t>(kMinReferenceRows, chunk.count / 4);
    for (const int32_t shift : candidates) {
        const size_t n_rows = count_reference_rows(tokens, chunk, base, shift);
        if (n_rows >= rows_needed) {
            best = shift;
            rows_needed = n_rows + 1;
        }
    }
    return best;
}

// Counts the chunk's reference rows, and widens the part of the base that must be decoded to cover them.
void add_reference_rows(Alignment &alignment, const Tokens &tokens, const ChunkRange &chunk, const Tokens &base,
                        int32_t shift) {
    for (size_t position = chunk.begin; position < chunk.used_end(); ++position) {
        if (has_reference_row(tokens, position, base, shift)) {
            const size_t base_position = position + shift;
            ++alignment.n_aligned;
            alignment.base_begin = std::min<uint32_t>(alignment.base_begin, segment_of(base_position));
            alignment.base_end = std::max<uint32_t>(alignment.base_end, base_position + 1);
        }
    }
}

} // namespace

Alignment align(const Tokens &tokens, size_t begin, size_t end, const Tokens &base) {
    const BlockIndex index = index_blocks(base, begin, end);
    Alignment alignment;
    alignment.base_begin = UINT32_MAX;
    int32_t previous_shift = 0;
    size_t n_missed_chunks = 0;
    for (const ChunkRange &chunk : cut_into_chunks(begin, end)) {
        std::optional<int32_t> shift;
        if (n_missed_chunks < kMaxMissedChunks) {
            shift = best_shift(tokens, chunk, base, candidate_shifts(tokens, chunk, index, previous_shift));
        }
        if (shift) {
            add_reference_rows(alignment, tokens, chunk, base, *shift);
            n_missed_chunks = 0;
        } else {
            ++n_missed_chunks;
        }
        alignment.shifts.push_back(shift);
        previous_shift = shift.value_or(0);
    }
    return alignment;
}

} // namespace kvseq::codec
