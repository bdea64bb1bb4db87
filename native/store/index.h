// The SQLite index of a store. It has a row for each record, a table of named numbers for statistics and the like, and
// a log of requests. The record files are the truth: all but the visit counts, the numbers and the log can be rebuilt
// from them.
#pragma once

#include "base/digest.h"
#include "base/files.h"
#include "base/level.h"
#include "store/database.h"
#include "store/record.h"

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace kvseq::store {

// What the index knows of a record. The fields that Header has too mean the same here.
struct Row {
    Digest id;
    Digest parent;
    Digest profile;
    Digest base;
    Kind kind = Kind::chunk;
    Level level = Level::lossless;
    bool is_raw = false;
    uint32_t begin = 0;
    uint32_t end = 0;
    uint64_t bytes = 0; // the size of the file
    uint64_t raw_bytes = 0;
    double heat = 0;      // the decaying count of visits that heat.h describes
    double last_used = 0; // in seconds since the epoch
    bool pinned = false;

    // Returns a row that says what a record is and where it lies. Its sizes, visits and pin are left at zero.
    static Row from(const Header &header);

    // Returns whether the record hangs from a root, directly or not.
    bool is_in_trie() const { return kind == Kind::chunk || kind == Kind::checkpoint; }
};

// The ids of the records that eviction must leave, because a record that is about to be written needs them: its parent
// and its base. Either may be zero.
using ProtectedIds = std::array<Digest, 2>;

// A file is counted as taking whole blocks of this size, which is the usual one.
constexpr uint64_t kBlockBytes = 4096;

// One more record can grow the index and the folder by this much, if each of their B-trees splits a page at once.
constexpr uint64_t kMaxOverheadBytes = 12 * kBlockBytes;

// One SQLite transaction, on one thread. Each operation opens its own: that is cheap, and a connection that stayed open
// could be left holding an index that another process has deleted and rebuilt.
//
// Any method may throw IndexDamaged.
class Index {
  public:
    enum class Mode : uint8_t {
        read,
        write,
        create, // This writes the schema into an empty file.
    };

    // Starts the transaction, which is rolled back unless commit() is called. Throws Fault::unsupported if a newer
    // version of kvseq wrote the index.
    Index(const Path &path, Mode mode);

    void commit();
    // Makes what was committed survive a power cut.
    void sync();
    // Reads the whole index, and throws IndexDamaged unless all its pages and totals are consistent.
    void check();

    std::optional<Row> find(const Digest &id);
    // Returns whether no chunk hangs from the record. Checkpoints may.
    bool is_leaf(const Digest &id);
    // Returns whether a chunk hangs from `parent` at that position.
    bool has_chunk_at(const Digest &parent, uint32_t position);
    // Returns the records whose Header::edge() is `edge`, the best level first.
    std::vector<Row> on_edge(const Digest &edge);
    // Returns the chunks and checkpoints that hang from `parent` at `min_position` or later.
    std::vector<Row> children(const Digest &parent, uint32_t min_position = 0);
    // Returns the records that have this base.
    std::vector<Row> deltas_of(const Digest &base);
    // Returns the checkpoints that hang from `parent` at `max_position` or earlier, and are no worse than `worst`. The
    // latest comes first, and among those at one position, the best.
    std::vector<Row> checkpoints(const Digest &parent, uint32_t max_position, Level worst);
    // Returns the records of a kind that has no parent: the roots, the models or the conversations.
    std::vector<Row> of_kind(Kind kind);
    std::vector<Row> all();
    std::vector<Row> raw_chunks();
    // Returns the records whose parent or base has no row, or whose parent ends before they begin.
    std::vector<Row> orphans();
    // Returns the record that is least worth keeping, among those that no other record needs. It is never one that is
    // pinned, is in `spared`, or is hotter than `max_heat`.
    std::optional<Row> eviction_victim(const ProtectedIds &spared, double max_heat);

    // Returns the size of all the records, each rounded up to whole blocks.
    uint64_t record_bytes();
    // Returns the size of all the raw chunks, and of the largest, rounded likewise.
    std::pair<uint64_t, uint64_t> total_and_largest_raw_bytes();
    // Returns the size that the index's own file will have once the transaction is committed.
    uint64_t own_bytes();

    void insert(const Row &row, const Digest &edge);
    // Writes the row's `heat`, `last_used` and `pinned`. The other fields never change.
    void update(const Row &row);
    // Erases one row, if it exists. It leaves the rows that need that one.
    void erase(const Digest &id);

    // The log of recent requests, the oldest first.
    std::vector<std::string> requests();
    void add_request(const std::string &line);
    // Erases all but the last `count`. With 0, the log takes no space at all.
    void trim_requests(size_t count);

    std::map<std::string, double> numbers();
    // Returns 0 for a number that was never set.
    double number(const std::string &name);
    // Reads a number that counts bytes. Even if the index is damaged, the result is safe to compute with.
    uint64_t byte_count(const std::string &name);
    void set_number(const std::string &name, double value);
    // Erases all the numbers, except the total that record_bytes() returns.
    void clear_numbers();
    // Among the numbers whose names start with `prefix`, erases all but the `count` largest.
    void trim_numbers(const std::string &prefix, size_t count);

  private:
    void begin_writing(Mode mode);
    void check_version();
    bool has_request_log();
    double pragma(const char *name);
    // Returns the rows that "SELECT ... FROM records" gives when it is followed by `clauses`.
    template <class... Values> std::vector<Row> select(const char *clauses, const Values &...values);

    Database database_;
};

} // namespace kvseq::store
