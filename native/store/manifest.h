// The objects of a shared store, and their names. docs/format.md specifies both.
//
// A manifest lists the records that hold a prefix. A published prompt has one at each of a fixed series of lengths,
// which are called marks, and each is named by a hash of the tokens up to its mark. So a reader finds the longest
// published prefix of its own prompt by bisection over the marks, and never has to list the store.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "base/level.h"
#include "store/record.h"

#include <cstdint>
#include <string>
#include <vector>

namespace kvseq::store {

// Returns the marks of a prompt in rising order: 16, 32, 64, 128, each multiple of 256, and the prompt's own length. A
// prompt of fewer than 16 tokens has none.
std::vector<uint32_t> marks_of(size_t n_tokens);

// Returns the name of the manifest for the first `mark` tokens of a prompt.
std::string manifest_name(const Digest &identity, Level level, const Tokens &tokens, uint32_t mark);
// Returns the name of the record whose file has the digest `content`.
std::string record_name(const Digest &content);
// Returns the name of a profile.
std::string profile_name(const Digest &id);

struct Manifest {
    // A chunk or a checkpoint.
    struct Item {
        Digest id;
        Digest content; // the digest of its file, for record_name()
        Digest profile;
        Kind kind = Kind::chunk;
        uint32_t begin = 0;
        uint32_t end = 0;
    };

    // The probe from the publisher's root, as JSON. It lets a reader check that its own build computes the same KV.
    std::string probe;
    // The prompt's tokens from this mark to the next.
    Tokens tail;
    // The chunks that hold the prompt up to the end of the tail, in order, and then the checkpoints along them.
    std::vector<Item> items;

    Bytes write() const;
    // Parses what write() returned. Throws KVSEQ_ERR_FORMAT.
    static Manifest read(View bytes);
};

} // namespace kvseq::store
