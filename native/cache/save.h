// Writes state that was copied from a host to the store. This runs on the save queue's thread.
#pragma once

#include "cache/prefix_cache.h"
#include "engine/messages.h"

namespace kvseq {

struct Checkpoint {
    uint32_t position = 0;
    Buffer<uint8_t> state;
};

struct Save {
    Tokens tokens;
    Buffer<uint8_t> attention; // a state with at least the positions that were not stored; may be empty
    std::vector<Checkpoint> checkpoints;

    // These say where later prompts are likely to leave the tokens.
    size_t n_prompt = 0; // the tokens after these are the answer; more than there are, if the prefill is under way
    size_t first_new = SIZE_MAX; // where the request's new tokens start, if an earlier save of it had some of them
    MessageEnds message_ends;
    size_t last_user_end = 0; // 0 if the user wrote no message, or the model needs no checkpoints

    bool can_calibrate = true;                      // false for a drafter that cannot run by itself
    std::shared_ptr<const PrefixCache> draft_cache; // to predict from, where it has these tokens; may be null

    // The memory that its copies of state take.
    size_t bytes() const;
    // The position after the first message, which is usually the system prompt. Past the prompt if no message ends.
    uint32_t first_message_end() const;
};

// Writes from the sequence's start to its end, so whatever is written before `stop` becomes true is of use.
void write_save(const PrefixCache &cache, const Save &save, const std::atomic<bool> &stop);

} // namespace kvseq
