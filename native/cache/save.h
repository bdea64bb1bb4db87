// Puts what was copied from a context on a shelf. This runs on the save queue's thread.
#pragma once

#include "cache/prefix_cache.h"

#include <set>

namespace kvseq {

struct Checkpoint {
    uint32_t position = 0;
    Buffer<uint8_t> state;
};

struct Save {
    Tokens tokens;
    Buffer<uint8_t> attention; // holds at least the positions that were not stored; may be empty
    std::vector<Checkpoint> checkpoints;
    std::set<int32_t> message_ends; // the tokens that end one
    size_t n_prompt = 0;            // the tokens after these are the answer
    size_t last_user_end = 0;
    bool can_calibrate = true;
    std::shared_ptr<const PrefixCache> draft; // to predict from, where it has these tokens; may be null

    size_t bytes() const;
};

// Writes from the sequence's start to its end, so whatever is written before `stop` is of use.
void write_save(const PrefixCache &cache, const Save &save, const std::atomic<bool> &stop);

} // namespace kvseq
