// The store's one kind of file: a checksummed header, and a payload that is opaque here.
#pragma once

#include "base/digest.h"
#include "base/files.h"
#include "base/level.h"

namespace kvseq::store {

// The numbers are stored.
enum class Kind : uint8_t {
    root,         // an identity: the top of one trie
    chunk,        // an edge of a trie: tokens, and their KV
    snapshot,     // a checkpoint: what cannot be cut by position, at the trie node `begin` tokens deep
    model,        // what was learned from reading a model's files
    conversation, // a named chat; never evicted
};

struct Header {
    Kind kind = Kind::chunk;
    Level level = Level::lossless; // no better than its ancestors'
    Digest id, parent;
    Digest profile;         // zero if the payload needs none
    Digest base;            // the last chunk that it reads of a near-duplicate, or of a draft model
    uint32_t begin = 0;     // the position of tokens[0], anywhere in the parent or at its end
    uint64_t raw_bytes = 0; // what the payload decodes to
    Tokens tokens;

    uint32_t end() const { return begin + static_cast<uint32_t>(tokens.size()); }
    // What the index finds it by.
    Digest edge() const;
};

struct Record {
    Header header;
    Bytes payload;

    // Sets the id from the parent's id, the fork, the tokens and the payload: a running hash of all
    // the tokens and coded integers that decoding will read.
    void name();
    // The bytes that go before the payload.
    Bytes framing() const;
    uint64_t file_size() const { return framing().size() + payload.size(); }
};

// The key of the edges that leave `parent` at `position` with `token`. The index holds no tokens, only these.
Digest edge_key(const Digest &parent, uint32_t position, int32_t token);

// The key of the roots whose ids share their first half with `root`.
Digest family_of(Digest root);

// Throws if a record's payload does not decode. It is given by whoever knows what payloads hold, and may be empty.
using Check = std::function<void(const Record &)>;

// What these throw says by its Fault why the record cannot be used.
Header read_header(const Path &path);
Record read_record(const Path &path, const Check &check = nullptr);
Record parse_record(View file, const Digest &id);

} // namespace kvseq::store
