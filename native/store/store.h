// The trie of chunks on disk: what a cache needs while it runs. inventory.h has what its owner needs.
#pragma once

#include "store/lock.h"

#include <set>

namespace kvseq::store {

// A chunk on a path, of which positions [begin, end) are used.
struct Link {
    Digest id, profile, base;
    Level level = Level::lossless;
    uint32_t begin = 0, end = 0;
};

struct Match {
    std::vector<Link> path;
    bool met_unreadable = false; // a record that might have led further, and may be readable the next time

    uint32_t length() const { return path.empty() ? 0 : path.back().end; }
    void cut(uint32_t most);
};

// Which records a lookup may use.
struct Filter {
    Level worst;
    std::set<Digest> lacking_profiles;
};

// Store::path_to(), within a query.
Match path_to(Index &index, const Digest &id, uint32_t end);

// What one request did, for the visit counts and the statistics.
struct Visit {
    std::vector<Link> path;
    std::map<std::string, double> add, set;
};

// Records to be stored, each the child of the one before.
struct Offer {
    std::vector<Record> records;
    std::vector<Digest> keys;   // each one's prefix_key()
    uint64_t earlier_bytes = 0; // of the same prompt, stored just before
    bool has_rivals = false;    // it is to be stored even beside another chain for the same tokens
};

// Holds no open file or lock between calls, so threads and processes can share one freely. Its copies share what it
// has learned of the lock, and of records that are of no use.
class Store {
  public:
    explicit Store(Config config) : config_(std::move(config)) {}
    // A copy whose waits for the lock end when `stop` becomes true.
    Store until(const std::atomic<bool> &stop) const;
    // One that never waits for it, for what is not worth a delay.
    Store without_waiting() const;

    const Config &config() const { return config_; }
    WriterLock &lock() const { return shared_->lock; }

    // The longest stored prefix of `tokens` under `root`. If `start`, an earlier match for a prefix of the same
    // tokens, is still there, the search goes on from its end.
    Match match(const Digest &root, const Tokens &tokens, const Filter &filter, const Match &start = {}) const;
    // The last snapshot along a path.
    std::optional<Row> snapshot(const Match &match, const Filter &filter) const;
    // The path from the root to position `end` of a chunk; empty if a part of it has gone.
    Match path_to(const Digest &id, uint32_t end) const;
    // The same, to the chunk's own end.
    Match path_through(const Digest &id) const;

    // Nothing if the record is missing or damaged, and then it is removed. Throws if it is unreadable or unsupported.
    std::optional<Record> load(const Digest &id, const Check &check = {}) const;
    // The same, with a warning in place of throwing.
    std::optional<Record> read(const Digest &id, const Check &check = {}) const;
    // Keeps this process's lookups from using a record.
    void set_aside(const Digest &id) const;
    // `id` if no file has that name, or else another made from it. Throws if that file cannot be read: it may be
    // the very record that is about to be written.
    Digest unused_name(Digest id) const;

    enum class Outcome : uint8_t {
        stored,
        stale, // the parent has gone, or another writer got there first: match again
        full,
    };
    // Stores as many of the records as are admitted.
    Outcome append(const Offer &offer) const;
    // After `full`: counts the refusal for these keys, and returns the error that explains it.
    Error refuse(const std::vector<Digest> &keys) const;
    // Stores or replaces a record that has no parent, if evicting others makes it fit.
    bool replace(const Record &record) const;
    void record(const std::vector<Visit> &visits) const;
    double number(const std::string &name) const;

    // Runs a query, after a repair if the index needs one. Skips it if there is no store yet.
    void query(const std::function<void(Index &)> &body) const;
    // Runs a change, and warns of whatever it came across.
    void change(const std::function<void(Transaction &)> &body, bool suspect = false) const;
    // The same, but returns that.
    Findings change_quietly(const std::function<void(Transaction &)> &body, bool suspect, double patience) const;
    // Warns, unless it has said the same lately.
    void complain(const std::string &message) const;

  private:
    struct Shared {
        WriterLock lock;
        std::mutex mutex;
        std::set<Digest> set_aside;
        std::set<std::string> complaints;
    };

    std::function<bool(const Row &)> exclusion(const Filter &filter) const;
    void remove_if_damaged(const Digest &id, const Check &check) const;
    void warn_of(const Findings &findings) const;

    Config config_;
    std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

} // namespace kvseq::store
