// A change to the store. Changes exclude each other, among threads and processes, and each is safe to interrupt at any
// point.
//
// A marker file is made durable before a change touches anything, and is removed once all of the change is synced. So a
// writer that holds the lock and finds the marker knows that an earlier change was cut off. It then reconciles the
// index with the files. Readers take no lock, and check what the index says against the files.
#pragma once

#include "base/digest.h"
#include "base/error.h"
#include "store/config.h"
#include "store/index.h"
#include "store/record.h"

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace kvseq::store {

// The problems that a change came across, as messages for the user.
struct Findings {
    std::vector<std::string> repairs; // what was removed or rebuilt
    std::vector<std::string> skipped; // files that could not be used, and were left as they are
};

// Returns the message for a record that cannot be used, and is left as it is.
inline std::string skipped_record_message(const Digest &id, const Error &error) {
    return join("record ", id.hex(), " is not used: ", error.what());
}

// Says when a change should first check the index and reconcile it with the files. That takes time in proportion to the
// store's size.
enum class Reconcile : uint8_t {
    if_needed, // if an earlier change was cut off, or the index turns out to be damaged
    always,
};

class Transaction {
  public:
    using Body = std::function<void(Transaction &)>;

    // Runs `body` and commits what it did. If the index turns out to be damaged, this repairs it and runs `body` a
    // second time. The caller must hold the writers' lock.
    static Findings run(const Config &config, Reconcile when, const Body &body);

    const Config &config() const { return config_; }
    Index &index() { return *index_; }
    // Returns Config::capacity() as it was when the change began.
    uint64_t capacity() const { return capacity_; }

    // Evicts leaves until a record of `bytes` fits under the cap, and returns whether it does. It never evicts a record
    // that is in `spared` or is hotter than `max_heat`.
    bool make_room(uint64_t bytes, const ProtectedIds &spared, double max_heat);

    // Writes a record's file and its row. A new record starts with `heat`, and one that replaces another keeps that
    // one's visits and pin. This throws rather than replace a file that is unreadable or unsupported.
    void put(const Record &record, double heat);

    // Erases a record and all that need it, and returns how many records that was.
    size_t erase(const Digest &id);

    // Deals with a record in which a reader found a fault. It reads the record again, now under the lock. If the file
    // is damaged or gone, it erases the record and all that need it. If the file is intact, it corrects the row.
    void remove_if_damaged(const Digest &id, const PayloadCheck &check = {});

    // Creates or removes the record's pin file, and updates its row.
    void set_pinned(Row row, bool pinned);

  private:
    Transaction(const Config &config, Findings &findings) : config_(config), findings_(findings) {}

    void run_once(Reconcile when, const Body &body);
    void open_index(Reconcile when);
    void rebuild_index(const IndexDamaged &damage);
    void commit();

    // These are reconcile() and its steps.
    void reconcile();
    std::set<Digest> scan_folder(std::map<Digest, Row> &unmatched_rows);
    void reconcile_record(const Digest &id, const std::optional<Row> &row);
    void erase_rows_without_files(const std::map<Digest, Row> &rows);
    void erase_orphans();
    void reconcile_pins(std::set<Digest> pin_files);
    bool was_skipped(const Digest &id);

    void write_row(const Header &header, double heat);
    void handle_fault(const Digest &id, const Error &error);

    const Config &config_;
    Findings &findings_;
    std::optional<Index> index_;
    uint64_t capacity_ = 0;
    // If reconcile() could not read a file, the marker stays, so that the next writer tries again.
    bool keeps_marker_ = false;
};

} // namespace kvseq::store
