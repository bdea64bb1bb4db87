// Whatever goes wrong with the disk costs at most a prefill, and the store then works again.
#include "fixtures/native/check.h"
#include "fixtures/native/temporary_folder.h"
#include "fixtures/native/toy_cache.h"
#include "store/inventory.h"
#include "store/store.h"

#include <algorithm>
#include <chrono>
#include <csignal>
#include <map>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>
#include <vector>

namespace kvseq::test {
namespace {

using store::Store;

// This is the size of a page both for the kernel and for SQLite.
constexpr size_t kDiskPageBytes = 4096;

bool flip_coin(Random &random) { return random() % 2 == 1; }

Bytes content_of(const Path &path) { return InputFile(path).read_all().view().copy(); }

// Returns a prompt that is unlikely to share any prefix with another.
Tokens unique_prompt(Random &random, size_t length) { return random_tokens(random, length, /*vocabulary_size=*/1000); }

// A disk that fails after a chosen number of operations, and that can simulate a power cut.
class FaultyFiles : public Files {
  public:
    // Every operation fails once this many have been made.
    int operations_left = INT32_MAX;

    void write(const Path &path, const std::vector<View> &parts) override {
        if (operations_left == 0 && !parts.empty()) {
            // The disk fills up in the middle of this write.
            const View first_half(parts[0].data, parts[0].size / 2);
            Files::write(path, {first_half});
        }
        count_operation();
        Files::write(path, parts);
        synced_content_.erase(path);
    }

    void rename(const Path &from, const Path &to) override {
        count_operation();
        Files::rename(from, to);
        synced_content_[to] = synced_content_[from];
    }

    void remove(const Path &path) override {
        count_operation();
        Files::remove(path);
    }

    void sync(const Path &path) override {
        count_operation();
        if (std::filesystem::is_directory(path)) {
            synced_entries_ = list_folder(path);
        } else {
            synced_content_[path] = content_of(path);
        }
    }

    void sync_with(const Path &path, const std::function<void()> &) override { sync(path); }

    // Leaves the folder as a power cut might. What was synced survives, and each later change is kept or lost at
    // random.
    void cut_power(const Path &folder, Random &random) {
        for (const Path &path : list_folder(folder)) {
            const Bytes content = surviving_content(path, random);
            const bool is_entry_synced =
                std::find(synced_entries_.begin(), synced_entries_.end(), path) != synced_entries_.end();
            if (is_entry_synced || flip_coin(random)) {
                Files::write(path, {content});
            } else {
                Files::remove(path);
            }
        }
        // A removal that was not synced can be lost too.
        for (const Path &path : synced_entries_) {
            if (!is_present(path) && flip_coin(random)) {
                Files::write(path, {synced_content_[path]});
            }
        }
    }

  private:
    void count_operation() {
        const bool fails = operations_left <= 0;
        --operations_left;
        if (fails) {
            fail(KVSEQ_ERR_IO, "No space left on device");
        }
    }

    // Returns a mix of a file as it was last synced and as it is now. Its size, and each page, come from either.
    Bytes surviving_content(const Path &path, Random &random) {
        Bytes mixed = synced_content_[path];
        const Bytes latest = content_of(path);
        const bool keeps_synced_size = flip_coin(random);
        if (!keeps_synced_size) {
            mixed.resize(latest.size());
        }
        const size_t common_size = std::min(mixed.size(), latest.size());
        for (size_t offset = 0; offset < common_size; offset += kDiskPageBytes) {
            if (flip_coin(random)) {
                std::copy_n(&latest[offset], std::min(kDiskPageBytes, common_size - offset), &mixed[offset]);
            }
        }
        return mixed;
    }

    std::map<Path, Bytes> synced_content_; // each file as it was at its last sync
    std::vector<Path> synced_entries_;     // the store's folder as it was at its last sync
};

// Checks that the store takes a prompt, accounts for every file in its folder, and has nothing left to repair.
void check_recovered(const Path &directory, const Tokens &tokens, uint64_t max_bytes = 0) {
    const ToyCache cache(store_config(directory, max_bytes));
    cache.restore(tokens);
    CHECK(cache.save(tokens) == Store::Outcome::stored);
    CHECK(cache.restore(tokens, Level::high, /*counts_visit=*/true) == tokens.size());

    constexpr size_t kOtherFiles = 2; // the root and the index
    const size_t n_chunks = store::take_inventory(cache.store).n_chunks;
    CHECK(list_folder(cache.store.config().folder()).size() == n_chunks + kOtherFiles);
    CHECK(cache.repairs() == 0);
}

enum class DiskFailure : uint8_t { stays_full, power_cut };

// Saves one prompt and removes another, on a disk that fails after `n_operations`. Checks that what was stored before
// is kept, and that the store recovers. Returns whether both changes were done before the disk failed.
bool change_on_failing_disk(int n_operations, DiskFailure failure, unsigned seed) {
    Random random(seed);
    const TemporaryFolder folder;
    FaultyFiles files;
    const ToyCache cache(store_config(folder.path, /*max_bytes=*/0, files));

    const Tokens earlier = unique_prompt(random, 20);
    const Tokens added = prefix_of(earlier, 13) + unique_prompt(random, 20); // It forks in the middle of a chunk.
    const Tokens removed = unique_prompt(random, 20);
    cache.save(earlier);
    cache.save(removed);

    files.operations_left = n_operations;
    const kvseq_status status = status_of([&] {
        cache.save(added);
        cache.remove(cache.match(removed).path.back());
    });
    CHECK(status == KVSEQ_OK || status == KVSEQ_ERR_IO);
    const bool completed = status == KVSEQ_OK;

    if (failure == DiskFailure::power_cut) {
        files.cut_power(cache.store.config().folder(), random);
    } else {
        CHECK(cache.restore(earlier) == earlier.size()); // Restoring needs no write.
    }

    // If the save completed, `added` must have survived, so it is not saved again.
    check_recovered(folder.path, completed ? earlier : added);
    const ToyCache reopened(store_config(folder.path));
    CHECK(reopened.restore(earlier) == earlier.size());
    CHECK(reopened.restore(added) == added.size());
    return completed;
}

// Makes the disk fail at its first operation, then at its second, and so on until the changes complete.
void fail_at_every_step(DiskFailure failure) {
    constexpr int kSeedsPerStep = 3;
    count_warnings();
    int n_completed = 0;
    for (int attempt = 0; n_completed < kSeedsPerStep; ++attempt) {
        if (change_on_failing_disk(attempt / kSeedsPerStep, failure, /*seed=*/attempt)) {
            ++n_completed;
        }
    }
}

TEST(a_disk_that_fails_at_any_step_loses_nothing_stored) { fail_at_every_step(DiskFailure::stays_full); }

TEST(a_power_cut_at_any_step_loses_nothing_stored) { fail_at_every_step(DiskFailure::power_cut); }

// Returns an offset near the end of one of the index's pages. SQLite fills its pages from the end, so that is in use.
size_t random_offset_in_index(Random &random, size_t file_size) {
    const size_t page = random() % (file_size / kDiskPageBytes);
    const size_t last_byte = (page + 1) * kDiskPageBytes - 1;
    return last_byte - random() % 300;
}

// Removes a file, truncates it or flips one of its bits. The trial's number decides which.
void damage_file(const Path &path, bool is_index, int trial, Random &random) {
    if (trial % 7 == 0) {
        unsynced.remove(path);
        return;
    }
    Bytes content = content_of(path);
    if (trial % 3 == 0) {
        content.resize(random() % content.size());
    } else {
        const size_t bit = random() % 8;
        const size_t offset = is_index ? random_offset_in_index(random, content.size()) : random() % content.size();
        content[offset] ^= 1 << bit;
    }
    unsynced.write(path, {content});
}

TEST(any_damaged_or_deleted_file_heals) {
    std::atomic<int> &n_warnings = count_warnings();
    Random random(3);
    for (int trial = 0; trial < 150; ++trial) {
        const TemporaryFolder folder;
        const ToyCache cache(store_config(folder.path));
        const store::Config &config = cache.store.config();
        const Tokens tokens = unique_prompt(random, 30);
        cache.save(tokens);

        const bool damages_index = trial % 2 == 1;
        Path victim = config.index();
        if (!damages_index) {
            const std::vector<store::Link> chunks = cache.match(tokens).path;
            victim = config.record(chunks[random() % chunks.size()].id);
        }
        damage_file(victim, damages_index, trial, random);

        n_warnings = 0;
        const size_t n_restored = cache.restore(tokens);
        if (!damages_index) {
            CHECK(n_restored < tokens.size());
            CHECK(n_warnings > 0);
        } else if (trial % 4 == 1) {
            cache.repairs(); // Half of the damaged indexes are verified first. The others must heal without that.
        }

        CHECK(cache.save(tokens) == Store::Outcome::stored);
        CHECK(cache.restore(tokens) == tokens.size());
        cache.repairs();
        check_recovered(folder.path, tokens);
    }
}

[[noreturn]] void serve_until_killed(const store::Config &config, unsigned seed) {
    Random random(seed);
    const ToyCache cache(config);
    while (true) {
        const size_t length = 1 + random() % 40;
        cache.serve(random_tokens(random, length, /*vocabulary_size=*/2));
    }
}

// Kills a child process, and checks that it had not already ended by itself.
void kill_child(pid_t child) {
    CHECK(kill(child, SIGKILL) == 0);
    int status = 0;
    CHECK(waitpid(child, &status, 0) == child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

TEST(two_hundred_kills_leave_the_store_sound) {
    constexpr uint64_t kCapBytes = 500'000;
    count_warnings();
    const TemporaryFolder folder;
    const store::Config config = store_config(folder.path, kCapBytes, real_files());
    Random random(4);
    int n_kills_during_a_change = 0;
    for (unsigned round = 0; round < 200; ++round) {
        const pid_t child = fork();
        CHECK(child >= 0);
        if (child == 0) {
            serve_until_killed(config, /*seed=*/round);
        }
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 30000));
        kill_child(child);

        if (is_present(config.marker())) {
            ++n_kills_during_a_change;
        }
        CHECK(bytes_under(folder.path) <= kCapBytes);
        // In the other rounds, the next child meets whatever this one left.
        if (round % 2 == 1) {
            check_recovered(folder.path, random_tokens(random, 20, /*vocabulary_size=*/2), kCapBytes);
        }
    }
    CHECK(n_kills_during_a_change > 20);
}

} // namespace
} // namespace kvseq::test
