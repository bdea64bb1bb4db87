// Where a store's files are, and how large it may grow.
#pragma once

#include "base/digest.h"
#include "base/files.h"
#include "store/index.h"

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

namespace kvseq::store {

struct Config {
    // The cache's directory. The store's own files are in a folder inside it.
    Path directory;
    // The cap that the user set, or 0 for the default that capacity() describes.
    uint64_t max_bytes = 0;
    // The bound that the user set on the raw tier, if any.
    std::optional<uint64_t> max_raw_bytes;
    // Tests replace these two, to inject faults and to move time.
    Files *files = &real_files();
    std::function<double()> clock = seconds_since_epoch;
    // If true, lookups ignore deltas, so that a save stores their tokens again beside them.
    bool hides_deltas = false;
    // True if the user asked for these very prompts to be stored, which gives them precedence in admit().
    bool is_warming = false;
    // If this is not null, a wait for the writers' lock ends as soon as it points to true.
    const std::atomic<bool> *stop = nullptr;

    static double seconds_since_epoch();

    // The first release keeps its files in first_folder(), and deletes any there that it cannot decode. So new files go
    // to folder(), where it does not look. Its records stay where they are, and are indexed and evicted with the
    // others.
    Path first_folder() const { return directory / "store"; }
    Path folder() const { return first_folder() / "2"; }
    Path first_index() const { return first_folder() / "kvseq.index"; }
    Path index() const { return folder() / "kvseq.index"; }
    Path lock_file() const { return first_folder() / "kvseq.lock"; } // which keeps that release out too
    Path marker() const { return folder() / "kvseq.changing"; }
    // These two look at the disk, to find the folder that has the record.
    Path record(const Digest &id) const;
    Path pin(const Digest &id) const { return record(id).replace_extension(".pin"); }
    // Returns the paths of all that is in either folder.
    std::vector<Path> list_files() const;
    // Returns whether the first release has changed its index since ours last changed, and so may have added records.
    bool is_first_index_newer() const;

    // Returns the heat of one visit that is made now. heat.h explains the scale.
    double heat() const;

    // Returns the bytes that count against the cap: the records, the index, and the two folders themselves.
    uint64_t usage(Index &index) const;

    // Returns the cap. That is `max_bytes` if it is set. The default is a quarter of the space that the store could
    // take on its disk, up to 20 GiB. But it is never less than the store has held: on a disk that other files are
    // filling, a cap that followed the store's present size would fall with every eviction.
    uint64_t capacity(Index &index) const;

    // Records the store's present size, for capacity(). `cap` is what capacity() returns now.
    void update_peak_usage(Index &index, uint64_t cap) const;

    // Returns whether the disk has so little free space that nothing new should be stored. It is always false if the
    // user set a cap.
    bool is_disk_full(Index &index) const;
};

} // namespace kvseq::store
