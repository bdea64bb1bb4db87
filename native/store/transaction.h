// A change to the store: exclusive among threads and processes, and safe to interrupt at any point.
//
// A marker file is made durable before the first change and removed after the last is synced.
// Whoever finds a marker while holding the lock knows that a change was cut off, and brings the
// index back in line with the files. Readers take no lock, and check what they read against the files.
#pragma once

#include "store/index.h"

#include <functional>

namespace kvseq::store {

struct Config {
    Path directory;
    uint64_t max_bytes = 0; // 0: see capacity()
    Files *files = &real_files();
    std::function<double()> clock = seconds_since_epoch;
    bool hides_deltas = false; // from matches, so that their tokens are stored again beside them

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
    // `max_bytes` if set. Otherwise a quarter of the room on the disk, up to 20 GiB, but no less than
    // the store holds: the default never evicts what a larger cap admitted.
    uint64_t capacity(Index &index) const;
};

class Transaction {
  public:
    // Runs `change`, and again after a repair if the index turns out damaged. Waits `patience`
    // seconds for other writers. Returns what was repaired; `suspect` forces a check.
    static std::vector<std::string> run(const Config &config, double patience, bool suspect,
                                        const std::function<void(Transaction &)> &change);

    Index &index() { return *index_; }

    // Evicts leaves until `bytes` more fit. Fails rather than evict `spared`, or one hotter than `hottest`.
    bool make_room(uint64_t bytes, const Spared &spared, double hottest);
    // Writes the file and its row. A record that replaces another keeps its visits and pin.
    void put(const Record &record);
    // Erases a record and all that needs it, and returns how many records that was.
    size_t erase(const Digest &id);
    // Reads a record in full, and corrects its row or erases it.
    void examine(const Digest &id);
    void set_pinned(Row row, bool pinned);

  private:
    Transaction(const Config &config, std::vector<std::string> &repairs) : config_(config), repairs_(repairs) {}
    void open(bool suspect);
    void reconcile();
    void enter(const Header &header);

    const Config &config_;
    std::vector<std::string> &repairs_;
    std::optional<Index> index_;
    uint64_t capacity_ = 0;
};

} // namespace kvseq::store
