// The SQLite index of a store's records. The files are the truth: everything here but the visit
// counts and the statistics can be rebuilt from them.
#pragma once

#include "store/record.h"

#include <map>

struct sqlite3;
struct sqlite3_stmt;

namespace kvseq::store {

struct Row {
    Digest id, parent, profile, base;
    Kind kind = Kind::chunk;
    Level level = Level::lossless;
    uint32_t begin = 0, end = 0;
    uint64_t bytes = 0, raw_bytes = 0;
    // log2 of the sum, over visits, of 2^(time / half-life). Decay is the same for all rows, so it
    // never changes their order and needs no updates.
    double heat = 0;
    double last_used = 0;
    bool pinned = false;
};

// Rebuilding the index is the cure.
struct IndexDamaged : Error {
    explicit IndexDamaged(const std::string &why) : Error(KVSEQ_ERR_FORMAT, "the index is damaged: " + why) {}
};

// What a record about to be written will need: its parent, and its base.
using Spared = std::array<Digest, 2>;

// Files take whole blocks.
constexpr uint64_t kBlockBytes = 4096;

// One connection, for one operation on one thread. Opening is cheap, and a connection that outlived
// its operation could be left holding a deleted file.
class Index {
  public:
    enum class Mode : uint8_t { read, write, create };

    // Starts a transaction, which is rolled back unless commit() is called.
    Index(const Path &path, Mode mode);
    ~Index();
    Index(const Index &) = delete;
    Index &operator=(const Index &) = delete;

    void commit();
    // Makes what was committed survive a power cut.
    void sync();
    // Throws IndexDamaged unless every page and total is consistent. Reads all of it.
    void check();

    std::optional<Row> find(const Digest &id);
    bool is_leaf(const Digest &id);
    std::vector<Row> on_edge(const Digest &edge);
    std::vector<Row> children(const Digest &parent, uint32_t from = 0);
    std::vector<Row> deltas_of(const Digest &base);
    // Those up to position `most`, the deepest first.
    std::vector<Row> snapshots(const Digest &parent, uint32_t most, Level worst);
    std::vector<Row> of_kind(Kind kind);
    std::vector<Row> all();
    std::vector<Row> orphans();
    // The record that no other needs and that is worth least: pins, `spared` and those above `most_heat` aside.
    std::optional<Row> victim(const Spared &spared, double most_heat);
    // Of all records, in whole blocks.
    uint64_t disk_bytes();
    // Of the index itself, once committed.
    uint64_t own_bytes();

    void insert(const Row &row, const Digest &edge);
    // Writes the visits and the pin.
    void update(const Row &row);
    void erase(const Digest &id);

    std::map<std::string, double> numbers();
    double number(const std::string &name);
    void set_number(const std::string &name, double value);
    void clear_numbers();
    // Of the numbers whose names start with `prefix`, keeps the `count` largest.
    void trim_numbers(const std::string &prefix, size_t count);

  private:
    class Statement;
    template <class... Values> std::vector<Row> select(const char *clauses, const Values &...values);
    void execute(const char *sql);
    void close();

    sqlite3 *db_ = nullptr;
    std::map<std::string, sqlite3_stmt *> prepared_; // by their SQL
};

} // namespace kvseq::store
