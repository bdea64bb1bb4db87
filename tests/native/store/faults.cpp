// Whatever goes wrong with the disk costs at most a prefill, and the store then works again.
#include "fixtures/native/toy_cache.h"

#include <csignal>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

namespace kvseq::test {
namespace {

using store::Store;

// Fails from its nth operation on. It also knows what a power cut would leave: a file's content as of its
// last sync, under the names that the folder had at its last sync, or any mix of that and what came later.
class FaultyFiles : public Files {
  public:
    int operations_left = INT32_MAX;

    void write(const Path &path, const std::vector<View> &parts) override {
        if (operations_left == 0 && !parts.empty()) {
            Files::write(path, {{parts[0].data, parts[0].size / 2}}); // a disk that fills up midway
        }
        count();
        Files::write(path, parts);
        synced_.erase(path);
    }
    void rename(const Path &from, const Path &to) override {
        count();
        Files::rename(from, to);
        synced_[to] = synced_[from];
    }
    void remove(const Path &path) override {
        count();
        Files::remove(path);
    }
    void sync(const Path &path) override {
        count();
        if (!std::filesystem::is_directory(path)) {
            synced_[path] = content(path);
            return;
        }
        listed_ = list_folder(path);
    }
    void sync_with(const Path &path, const std::function<void()> &) override { sync(path); }

    void cut_power(const Path &folder, Random &random) {
        for (const Path &path : list_folder(folder)) {
            Bytes left = synced_[path];
            const Bytes latest = content(path);
            left.resize(random() % 2 ? left.size() : latest.size());
            for (size_t page = 0; page < std::min(left.size(), latest.size()); page += 4096) {
                if (random() % 2) {
                    std::copy_n(&latest[page], std::min<size_t>({4096, left.size() - page, latest.size() - page}),
                                &left[page]);
                }
            }
            const bool durable = std::find(listed_.begin(), listed_.end(), path) != listed_.end();
            durable || random() % 2 ? Files::write(path, {left}) : Files::remove(path);
        }
        for (const Path &path : listed_) {
            if (!is_present(path) && random() % 2) {
                Files::write(path, {synced_[path]}); // its removal was lost
            }
        }
    }

  private:
    static Bytes content(const Path &path) { return InputFile(path).read_all().view().copy(); }

    void count() {
        if (operations_left-- <= 0) {
            fail(KVSEQ_ERR_IO, "No space left on device");
        }
    }

    std::map<Path, Bytes> synced_;
    std::vector<Path> listed_;
};

// The store takes a new prompt, accounts for every file, and has nothing left to repair.
void check_recovered(const Path &folder, const Tokens &tokens, uint64_t cap = 0) {
    const ToyCache cache({folder, cap, &unsynced});
    cache.restore(tokens);
    CHECK(cache.save(tokens) == Store::Outcome::stored && cache.restore(tokens, Level::high, true) == tokens.size());
    const size_t n_fixed = 3; // the root, the index and the lock
    CHECK(store::take_inventory(cache.store).n_chunks + n_fixed == list_folder(cache.store.config().folder()).size());
    CHECK(cache.repairs() == 0);
}

void fail_at_every_step(bool lose_power) {
    count_warnings();
    for (int attempt = 0, survived = 0; survived < 3; ++attempt) {
        Random random(attempt);
        const TemporaryFolder folder;
        FaultyFiles files;
        const ToyCache cache({folder.path, 0, &files});
        const Tokens first = random_tokens(random, 20, 1000),
                     second = Tokens(&first[0], &first[13]) + random_tokens(random, 20, 1000);
        const Tokens doomed = random_tokens(random, 20, 1000);
        cache.save(first);
        cache.save(doomed);
        files.operations_left = attempt / 3;
        const kvseq_status status = status_of([&] {
            cache.save(second);
            cache.remove(cache.store.match(cache.root, doomed, {Level::high}).path.back());
        });
        CHECK(status == KVSEQ_OK || status == KVSEQ_ERR_IO);
        survived += status == KVSEQ_OK;
        if (lose_power) {
            files.cut_power(cache.store.config().folder(), random);
        } else {
            CHECK(cache.restore(first) == first.size()); // while the disk is still full, or read-only
        }
        check_recovered(folder.path, status == KVSEQ_OK ? first : second);
        const ToyCache after({folder.path, 0, &unsynced});
        CHECK(after.restore(first) == first.size() && after.restore(second) == second.size());
    }
}

TEST(a_disk_that_fails_at_any_step_loses_nothing_stored) { fail_at_every_step(false); }
TEST(a_power_cut_at_any_step_loses_nothing_stored) { fail_at_every_step(true); }

TEST(any_damaged_or_deleted_file_heals) {
    std::atomic<int> &warnings = count_warnings();
    Random random(3);
    for (int i = 0; i < 150; ++i) {
        const TemporaryFolder folder;
        const ToyCache cache({folder.path, 0, &unsynced});
        const Tokens tokens = random_tokens(random, 30, 1000);
        cache.save(tokens);
        const bool index = i % 2;
        const Path victim = index ? cache.store.config().index()
                                  : cache.store.config().record(
                                        cache.store.match(cache.root, tokens, {Level::high}).path[random() % 4].id);
        Bytes content = InputFile(victim).read_all().view().copy();
        if (i % 3 == 0) {
            content.resize(random() % content.size());
        } else { // SQLite fills its pages from the end
            content[index ? random() % (content.size() / 4096) * 4096 + 4095 - random() % 300
                          : random() % content.size()] ^= 1 << random() % 8;
        }
        i % 7 ? unsynced.write(victim, {content}) : unsynced.remove(victim);

        warnings = 0;
        const size_t restored = cache.restore(tokens);
        CHECK(index || (restored < tokens.size() && warnings > 0));
        if (index && i % 4 == 1) {
            cache.repairs();
        }
        CHECK(cache.save(tokens) == Store::Outcome::stored && cache.restore(tokens) == tokens.size());
        cache.repairs();
        check_recovered(folder.path, tokens);
    }
}

TEST(two_hundred_kills_leave_the_store_sound) {
    constexpr uint64_t kCap = 500'000;
    count_warnings();
    const TemporaryFolder folder;
    Random random(4);
    int mid_change = 0;
    for (unsigned kill_number = 0; kill_number < 200; ++kill_number) {
        const pid_t child = fork();
        if (child == 0) {
            Random own(kill_number);
            const ToyCache cache({folder.path, kCap});
            for (;;) {
                const Tokens tokens = random_tokens(own, 1 + own() % 40, 2);
                cache.restore(tokens, Level::high, true);
                cache.save(tokens);
            }
        }
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 30000));
        int status = 0;
        CHECK(kill(child, SIGKILL) == 0 && waitpid(child, &status, 0) == child && WIFSIGNALED(status) &&
              WTERMSIG(status) == SIGKILL);
        mid_change += is_present(store::Config{folder.path}.marker());
        CHECK(bytes_under(folder.path) <= kCap);
        if (kill_number % 2) { // otherwise the next child meets what this one left
            check_recovered(folder.path, random_tokens(random, 20, 2), kCap);
        }
    }
    CHECK(mid_change > 20);
}

} // namespace
} // namespace kvseq::test
