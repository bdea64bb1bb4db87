// The store: for each identity, a trie over tokens whose edges are chunks of KV on disk. docs/store.md describes it.
//
// This header has what a cache needs while it runs: looking up, reading, appending and counting visits. inventory.h,
// removal.h and verify.h have what the store's owner needs to manage it.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/level.h"
#include "base/threads.h"
#include "store/config.h"
#include "store/index.h"
#include "store/lock.h"
#include "store/match.h"
#include "store/record.h"
#include "store/transaction.h"

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace kvseq::store {

// Says which records a lookup may use.
struct Filter {
    // Records of a worse level than this are ignored.
    Level worst;
    // So are the records that need one of these profiles.
    std::set<Digest> missing_profiles;
};

// What one request did, for the visit counts and the statistics.
struct Visit {
    // The records that the request used.
    std::vector<Link> path;
    // Amounts to add to the index's numbers, by name.
    std::map<std::string, double> add;
    // New values for the index's numbers, by name.
    std::map<std::string, double> set;
    // A line for the log of recent requests, unless it is empty.
    std::string request;
};

// A chain of records to append to a trie.
struct RecordChain {
    // Each record is the child of the one before it. There must be at least one, and all the deltas among them must
    // have the same base.
    std::vector<Record> records;
    // The prefix_key() of each record's end.
    std::vector<Digest> keys;
    // How much of the same prompt was stored just before these records.
    uint64_t earlier_bytes = 0;
    // If true, the chain is stored even if the trie already has an edge there that could serve in its place.
    bool allows_duplicate = false;

    // Returns what the records will count against the cap.
    uint64_t bytes() const;
};

// A handle on a store. It holds no open file and no lock between calls, so threads and processes can share a store
// freely. Copies of a handle share what it has learned: whether the lock is stuck, which records are excluded, and
// which warnings were given.
class Store {
  public:
    explicit Store(Config config) : config_(std::move(config)) {}

    // Returns a copy whose waits for the writers' lock end as soon as `stop` is true. `stop` must outlive the copy.
    Store until(const std::atomic<bool> &stop) const;
    // Returns a copy that never waits for the lock, for changes that are not worth a delay.
    Store without_waiting() const;

    const Config &config() const { return config_; }
    WriterLock &lock() const { return shared_->lock; }

    // --- Looking up ---

    // Returns the longest stored prefix of `tokens` under `root`. It removes any damaged record that it meets.
    //
    // `start` may be an earlier match for a prefix of the same tokens. If that is still usable, the search goes on from
    // its end, and does not read its chunks again.
    Match match(const Digest &root, const Tokens &tokens, const Filter &filter, const Match &start = {}) const;
    // Returns the last usable checkpoint along a path.
    std::optional<Row> last_checkpoint(const Match &match, const Filter &filter) const;
    // Returns the path from the root to position `end` of chunk `id`. It is empty if any part of it has gone.
    Match path_to(const Digest &id, uint32_t end) const;
    // Returns the path from the root to the end of chunk `id`. It is empty if any part of it has gone.
    Match path_through(const Digest &id) const;
    // Returns one of the index's numbers, or 0 if it was never set.
    double number(const std::string &name) const;

    // --- Reading ---

    // Reads a record. If it is missing or damaged, or `check` finds it so, this removes it with all that need it and
    // returns nothing. Throws if it is unreadable or unsupported.
    std::optional<Record> load(const Digest &id, const PayloadCheck &check = {}) const;
    // Reads a record as load() does. But if it is unreadable or unsupported, this warns and returns nothing.
    std::optional<Record> read(const Digest &id, const PayloadCheck &check = {}) const;
    // Excludes a record from the lookups of this handle and its copies, and leaves it on disk.
    void exclude_record(const Digest &id) const;

    // --- Writing ---

    // Returns `id` if no file has that name, and otherwise a free id that is derived from it. Throws if a file of that
    // name cannot be read, because it may hold the very record that is about to be written.
    Digest unused_id(Digest id) const;

    enum class Outcome : uint8_t {
        stored,
        stale, // The parent or base has gone, or another writer stored these tokens first. Match again, and retry.
        full,  // A record was not admitted. Those before it were stored.
    };
    // Stores the records in order, for as long as admit() accepts them, and the raw tier has room for raw ones.
    Outcome append(const RecordChain &offer) const;
    // Call this after Outcome::full, with the keys of what was not stored. It counts their refusal, and returns the
    // error that explains it to the user.
    Error refuse(const std::vector<Digest> &keys) const;
    // Stores or replaces a record that has no parent, and evicts records of any heat for it. Returns whether it fits.
    bool replace(const Record &record) const;
    // Adds what these requests did to the visit counts, the statistics and the log.
    void record(const std::vector<Visit> &visits) const;

    // --- Direct access ---

    // Runs `body` on the index, without the lock. If the index turns out to be damaged, this repairs it and runs `body`
    // again, so `body` must start its results afresh. If the store does not exist yet, `body` is not run.
    void query(const std::function<void(Index &)> &body) const;
    // Takes the lock, runs `body` as Transaction::run() does, and warns of any problems that it came across.
    void change(const Transaction::Body &body, Reconcile when = Reconcile::if_needed) const;
    // Makes a change as change() does, but returns the problems and does not warn of them.
    Findings change_quietly(const Transaction::Body &body, Reconcile when, double lock_timeout_seconds) const;

    // Gives a warning, unless this handle or a copy has recently given the same one.
    void warn_once(const std::string &message) const;

  private:
    struct Shared {
        WriterLock lock;
        // The mutex guards the two members after it.
        std::mutex mutex;
        std::set<Digest> excluded_ids;
        std::set<std::string> recent_warnings;
    };

    bool is_excluded(const Digest &id, const Digest &profile, const Filter &filter) const;
    bool can_resume(Index &index, const Match &start, const Filter &filter) const;
    bool admit_chain(Transaction &change, const RecordChain &offer) const;
    void remove_if_damaged(const Digest &id, const PayloadCheck &check) const;
    void index_first_release_records() const;
    bool remember_warning(const std::string &message) const;
    void warn_of(const Findings &findings) const;

    Config config_;
    std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

} // namespace kvseq::store
