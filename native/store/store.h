// The trie of chunks on disk: what a cache needs while it runs. inventory.h has what its owner needs.
#pragma once

#include "store/transaction.h"

namespace kvseq::store {

// A chunk on a path, of which positions [begin, end) are used.
struct Link {
    Digest id, profile, base;
    Level level = Level::lossless;
    uint32_t begin = 0, end = 0;
};

struct Match {
    std::vector<Link> path;

    uint32_t length() const { return path.empty() ? 0 : path.back().end; }
    void cut(uint32_t most);
};

// The same, within a query.
Match path_to(Index &index, const Digest &id, uint32_t end);

// What one request did, for the visit counts and the statistics.
struct Visit {
    std::vector<Link> path;
    std::map<std::string, double> add, set;
};

// Holds no open file or lock between calls, so threads and processes can share one freely.
class Store {
  public:
    explicit Store(Config config) : config_(std::move(config)) {}

    const Config &config() const { return config_; }

    // The longest stored prefix of `tokens` under `root`, among chunks no worse than `worst`.
    Match match(const Digest &root, const Tokens &tokens, Level worst) const;
    // The last snapshot along a path, among those no worse than `worst`.
    std::optional<Row> snapshot(const Match &match, Level worst) const;
    // The path from the root to position `end` of a chunk; empty if a part of it has gone.
    Match path_to(const Digest &id, uint32_t end) const;
    // Nothing if the record is absent or damaged. Damage is reported and removed.
    std::optional<Record> read(const Digest &id) const;

    enum class Outcome : uint8_t {
        stored,
        stale, // the parent has gone, or another writer got there first: match again
        full,
    };
    // Stores a chain, each record the child of the one before, and keeps as many as fit.
    // `earlier_bytes` are those of the chain that leads up to it. A chain that `has_rivals` is stored even beside
    // another for the same tokens.
    Outcome append(const std::vector<Record> &records, uint64_t earlier_bytes = 0, bool has_rivals = false) const;
    // Stores or replaces a record that has no parent, if it fits.
    bool replace(const Record &record) const;
    void erase(const Digest &id) const;
    void record(const std::vector<Visit> &visits) const;
    double number(const std::string &name) const;

    // Runs a query, after a repair if the index needs one. Skips it if there is no store yet.
    void query(const std::function<void(Index &)> &body) const;
    // Runs a change, and warns of whatever it had to repair.
    void change(const std::function<void(Transaction &)> &body, bool suspect = false) const;

  private:
    void examine(const Digest &id) const;

    Config config_;
};

} // namespace kvseq::store
