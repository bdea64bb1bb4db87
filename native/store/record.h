// The store's one kind of file. A record has a checksummed header, and a checksummed payload that is opaque to the
// store. docs/format.md specifies the bytes.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "base/files.h"
#include "base/level.h"

#include <cstdint>
#include <functional>
#include <utility>

namespace kvseq::store {

// Files hold these numbers, so they must not change.
enum class Kind : uint8_t {
    root = 0,         // The top of one trie. It describes the identity whose KV the trie holds.
    chunk = 1,        // An edge of a trie: some tokens, and their KV.
    checkpoint = 2,   // A checkpoint: the state that cannot be cut by position, as it was after `begin` tokens.
    model = 3,        // The digest of a model's files, so that they need not be read again.
    conversation = 4, // A named chat. It is never evicted.
};

// How a chunk holds its KV.
enum class Coding : uint8_t {
    predicted, // It is compressed, and may be predicted from the chunks before it. Other kinds of record say this too.
    raw,       // It is not compressed yet: see raw_tier.h.
    independent, // It was compressed while its parent was raw, so it is predicted from none of the chunks before it.
};

// Files and the index hold a record's kind and coding as one number. The two later codings follow the last kind.
constexpr uint8_t stored_kind(Kind kind, Coding coding) {
    const Kind first = coding == Coding::predicted ? kind : Kind::conversation;
    return static_cast<uint8_t>(first) + static_cast<uint8_t>(coding);
}
std::pair<Kind, Coding> parse_stored_kind(uint8_t number);

// The greatest kind and level that this version knows in a record. Only a newer version writes greater ones.
constexpr uint8_t kMaxStoredKind = stored_kind(Kind::chunk, Coding::independent);
constexpr Level kMaxRecordLevel = Level::replay;

struct Header {
    Kind kind = Kind::chunk;
    Coding coding = Coding::predicted;
    // A record's level is never better than that of its ancestors.
    Level level = Level::lossless;
    Digest id;
    // This is zero unless the record is a chunk or a checkpoint.
    Digest parent;
    // The profile that decoding the payload needs, or zero.
    Digest profile;
    // The last chunk of another path that decoding the payload reads, or zero. That path holds a near-duplicate of the
    // prompt, or a draft model's KV for it. A record that has a base is called a delta.
    Digest base;
    // The position of tokens[0] in the prompt. It may lie anywhere within the parent, or at the parent's end.
    uint32_t begin = 0;
    // The size of the payload once it is decoded.
    uint64_t raw_bytes = 0;
    // Only a chunk has tokens.
    Tokens tokens;

    uint32_t end() const { return begin + static_cast<uint32_t>(tokens.size()); }

    // Returns the key by which Index::on_edge() finds this record: family_of() for a root, edge_key() for a chunk or a
    // checkpoint, and the id for any other.
    Digest edge() const;
};

struct Record {
    Header header;
    Bytes payload;

    // Sets the id of a chunk or checkpoint, from its parent, base, position, level, tokens and payload. Through the
    // parent and the base, the id covers every token and every coded byte that decoding the record will read.
    //
    // A raw chunk keeps its id when it is compressed, so that its children need not change. Its id is random, since the
    // same KV may be compressed otherwise at another time.
    void name();

    // Returns the bytes that come before the payload in the record's file.
    Bytes framing() const;

    uint64_t file_size() const;
};

// Returns the key of the edges that leave `parent` at `position` with `token`. The index holds these keys in place of
// tokens, so that it reveals no prompt.
Digest edge_key(const Digest &parent, uint32_t position, int32_t token);

// The first half of a root's id names its identity, and the second half tells apart the builds of llama.cpp that
// compute different KV for that identity. The roots of one identity are a family.
constexpr size_t kFamilyBytes = sizeof(Digest) / 2;

// Returns the key that `root` shares with the rest of its family.
Digest family_of(Digest root);

// A function that throws if a record's payload does not decode. The layer that knows what payloads hold supplies it.
// Wherever one is taken, it may be empty.
using PayloadCheck = std::function<void(const Record &)>;

// These three throw an Error whose fault() says why the record cannot be used.

// Reads and checks only the header of a record's file.
Header read_header(const Path &path);
// Reads and checks a record's whole file, and then calls `check`.
Record read_record(const Path &path, const PayloadCheck &check = nullptr);
// Parses and checks the bytes of a file that should hold record `id`.
Record parse_record(View file, const Digest &id);

// Reads a record's payload a piece at a time, to wherever its reader wants it. It throws as those three do.
class PayloadStream {
  public:
    explicit PayloadStream(const Path &path);

    const Header &header() const { return header_; }
    uint64_t left() const { return file_.size() - offset_; }
    // The read that reaches the end checks all that was read.
    void read(void *out, size_t size);

  private:
    const InputFile file_;
    Header header_;
    uint64_t offset_ = 0;
    uint64_t expected_checksum_ = 0;
    Checksummer checksummer_;
};

} // namespace kvseq::store
