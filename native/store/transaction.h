// A change to the store: exclusive among threads and processes, and safe to interrupt at any point.
//
// A marker file is made durable before the first change and removed after the last is synced.
// Whoever finds a marker while holding the lock knows that a change was cut off, and brings the
// index back in line with the files. Readers take no lock, and check what they read against the files.
#pragma once

#include "store/index.h"

#include <atomic>
#include <functional>

namespace kvseq::store {

struct Config {
    Path directory;
    uint64_t max_bytes = 0; // 0: see capacity()
    Files *files = &real_files();
    std::function<double()> clock = seconds_since_epoch;
    bool hides_deltas = false;               // from matches, so that their tokens are stored again beside them
    bool is_warming = false;                 // the user asked for these very prompts to be stored: see admission.h
    const std::atomic<bool> *stop = nullptr; // ends a wait for the lock

    static double seconds_since_epoch();

    Path folder() const { return directory / "store"; }
    Path index() const { return folder() / "kvseq.index"; }
    Path marker() const { return folder() / "kvseq.changing"; }
    Path record(const Digest &id) const { return folder() / (id.hex() + ".rec"); }
    Path pin(const Digest &id) const { return folder() / (id.hex() + ".pin"); }

    // The heat of one visit, now.
    double heat() const;
    // All that counts against the cap.
    uint64_t usage(Index &index) const;
    // `max_bytes` if set. Otherwise a quarter of the room on the disk, up to 20 GiB, but no less than the store
    // has held: a cap that followed the store's size would fall with every eviction.
    uint64_t capacity(Index &index) const;
    // Without `max_bytes`: whether so little is free that the store should stay as it is.
    bool is_disk_full(Index &index) const;
};

// What a change came across, in words for the user.
struct Findings {
    std::vector<std::string> repairs;
    std::vector<std::string> skipped; // files that could not be used, and were left as they are
};

// The words for a record that is skipped.
inline std::string not_used(const Digest &id, const Error &error) {
    return join("record ", id.hex(), " is not used: ", error.what());
}

class Transaction {
  public:
    // Runs `change`, and again after a repair if the index turns out damaged. `suspect` forces a check.
    // The caller holds the lock.
    static Findings run(const Config &config, bool suspect, const std::function<void(Transaction &)> &change);

    const Config &config() const { return config_; }
    Index &index() { return *index_; }
    uint64_t capacity() const { return capacity_; }

    // Evicts leaves until `bytes` more fit. Fails rather than evict `spared`, or any above `most_heat`.
    bool make_room(uint64_t bytes, const Spared &spared, double most_heat);
    // Writes the file and its row. A record that replaces another keeps its visits and pin.
    // Throws rather than replace a file that is unreadable or unsupported.
    void put(const Record &record, double heat);
    // Erases a record and all that needs it, and returns how many records that was.
    size_t erase(const Digest &id);
    // The one step that removes a record for a fault. It reads the record again, and erases it, with all that needs
    // it, only if it is damaged or its file has gone. If it is sound, this corrects its row.
    void remove_if_damaged(const Digest &id, const Check &check = {});
    void set_pinned(Row row, bool pinned);

  private:
    Transaction(const Config &config, Findings &findings) : config_(config), findings_(findings) {}
    void open(bool suspect);
    void reconcile();
    void remember_size();
    void enter(const Header &header, double heat);
    void deal_with(const Digest &id, const Error &error);

    const Config &config_;
    Findings &findings_;
    std::optional<Index> index_;
    uint64_t capacity_ = 0;
    bool is_reconciled_ = true; // false if a file could not be read, so that the next writer looks again
};

} // namespace kvseq::store
