// How a shared store says what it has of a prefix. A published prompt has a manifest at each of its *marks*, named by
// a hash of the tokens up to there. So a reader finds the longest by bisection, and never lists anything.
#pragma once

#include "store/record.h"

namespace kvseq::store {

// Rising lengths: 16, 32, 64, 128, each multiple of 256, and the prompt's own. None if it is shorter than the first.
std::vector<uint32_t> marks_of(size_t n_tokens);

std::string manifest_name(const Digest &identity, Level level, const Tokens &tokens, uint32_t mark);
std::string record_name(const Digest &content);
std::string profile_name(const Digest &id);

struct Manifest {
    struct Item {
        Digest id, content, profile;
        Kind kind = Kind::chunk;
        uint32_t begin = 0, end = 0;
    };

    std::string probe;       // as in the publisher's root
    Tokens tail;             // what follows the mark, up to the next one
    std::vector<Item> items; // the chunks that hold all those tokens, in order, and then their checkpoints

    Bytes write() const;
    // Throws KVSEQ_ERR_FORMAT.
    static Manifest read(View bytes);
};

} // namespace kvseq::store
