// Lookups, removal and eviction in a store whose disk works.
#include "store/store.h"

#include "fixtures/native/check.h"
#include "fixtures/native/temporary_folder.h"
#include "fixtures/native/toy_cache.h"
#include "store/inventory.h"
#include "store/removal.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace kvseq::test {
namespace {

using store::Store;

// With this many different tokens, two random prompts seldom share even their first one.
constexpr uint32_t kLargeVocabulary = 1000;

struct SavedPrompt {
    Tokens tokens;
    Level level;
};

// Returns how many tokens the store should restore. A stored prefix serves its own level and the worse ones.
size_t naive_longest_prefix(const std::vector<SavedPrompt> &saved, const Tokens &tokens, Level level) {
    size_t longest = 0;
    for (const SavedPrompt &prompt : saved) {
        if (prompt.level <= level) {
            longest = std::max(longest, common_prefix(tokens, prompt.tokens));
        }
    }
    return longest;
}

// Returns a random prefix of one of the saved prompts, followed by some new tokens.
Tokens random_fork(Random &random, const std::vector<SavedPrompt> &saved) {
    Tokens stem;
    if (!saved.empty()) {
        stem = saved[random() % saved.size()].tokens;
    }
    stem.resize(random() % (stem.size() + 1));
    const size_t n_new = 1 + random() % 20;
    return stem + random_tokens(random, n_new, /*vocabulary_size=*/3);
}

TEST(the_trie_agrees_with_a_naive_search) {
    count_warnings();
    for (unsigned seed = 0; seed < 4; ++seed) {
        Random random(seed);
        const TemporaryFolder folder;
        const ToyCache cache(store_config(folder.path));
        std::vector<SavedPrompt> saved;
        for (int step = 0; step < 250; ++step) {
            const Tokens tokens = random_fork(random, saved);
            const auto level = static_cast<Level>(random() % 3); // lossless, high or compact
            const bool counts_visit = step % 2 == 1;
            CHECK(cache.restore(tokens, level, counts_visit) == naive_longest_prefix(saved, tokens, level));

            if (random() % 2 == 1) {
                CHECK(cache.save(tokens, level) == Store::Outcome::stored);
                saved.push_back({tokens, level});
            } else if (random() % 30 == 0) {
                unsynced.remove(cache.store.config().index());
            }
        }
        CHECK(cache.repairs() == 0);
    }
}

// Returns prompts that fork from one another. Each ends with a token of its own, so none is a prefix of another.
std::vector<Tokens> random_tree_of_prompts(Random &random, int32_t count) {
    std::vector<Tokens> prompts;
    for (int32_t i = 0; i < count; ++i) {
        Tokens stem;
        if (!prompts.empty()) {
            stem = prompts[random() % prompts.size()];
            stem.resize(random() % stem.size());
        }
        const size_t n_new = random() % 20;
        const Tokens own_last_token{100 + i};
        prompts.push_back(stem + random_tokens(random, n_new, /*vocabulary_size=*/2) + own_last_token);
    }
    return prompts;
}

TEST(removing_an_entry_leaves_exactly_what_others_share) {
    for (unsigned seed = 0; seed < 6; ++seed) {
        Random random(seed);
        const TemporaryFolder folder;
        const ToyCache cache(store_config(folder.path));
        std::vector<Tokens> kept = random_tree_of_prompts(random, 15);
        for (const Tokens &prompt : kept) {
            cache.save(prompt);
        }

        std::shuffle(kept.begin(), kept.end(), random);
        while (!kept.empty()) {
            const Tokens removed = kept.back();
            kept.pop_back();
            CHECK(cache.remove(cache.match(removed).path.back()) > 0);

            size_t n_shared = 0;
            for (const Tokens &other : kept) {
                CHECK(cache.restore(other) == other.size());
                n_shared = std::max(n_shared, common_prefix(removed, other));
            }
            CHECK(cache.restore(removed) == n_shared);
        }
        CHECK(store::take_inventory(cache.store).n_chunks == 0);
        CHECK(cache.repairs() == 0);
    }
}

// A cache with room for only about ten prompts of 40 tokens. Its clock gains a minute each time that it is read.
struct CrowdedCache {
    static constexpr uint64_t kCapBytes = 600'000;

    TemporaryFolder folder;
    double now = 1e9;
    ToyCache cache{config()};

    CrowdedCache() { cache.token_bytes = 1000; }

    store::Config config() {
        store::Config config = store_config(folder.path, kCapBytes);
        config.clock = [this] {
            now += 60;
            return now;
        };
        return config;
    }

    // Saves prompts that are never asked for again.
    void flood(Random &random, int n_prompts) const {
        for (int i = 0; i < n_prompts; ++i) {
            cache.save(random_tokens(random, 40, kLargeVocabulary));
        }
    }

    // Another prompt may share a token or two by chance, so this asks only that no whole chunk is left.
    bool has_evicted(const Tokens &prompt) const { return cache.restore(prompt) < cache.chunk_tokens; }
};

TEST(a_shared_prefix_and_a_pin_outlive_a_flood) {
    count_warnings();
    Random random(1);
    CrowdedCache crowded;
    const ToyCache &cache = crowded.cache;

    const Tokens pinned = random_tokens(random, 40, kLargeVocabulary);
    const Tokens shared = random_tokens(random, 80, kLargeVocabulary);
    const Tokens used_once = random_tokens(random, 40, kLargeVocabulary);
    cache.save(pinned);
    store::pin(cache.store, cache.match(pinned).path.back().id, /*pinned=*/true);
    cache.save(used_once);
    for (int i = 0; i < 6; ++i) {
        cache.serve(shared + random_tokens(random, 10, kLargeVocabulary));
    }

    // The marker makes the next change reconcile the index, which must keep the visit counts.
    unsynced.write(cache.store.config().marker(), {});
    Tokens latest;
    for (int i = 0; i < 150; ++i) {
        latest = random_tokens(random, 40, kLargeVocabulary);
        CHECK(cache.save(latest) == Store::Outcome::stored);
        CHECK(bytes_under(crowded.folder.path) <= CrowdedCache::kCapBytes);
    }
    CHECK(cache.restore(latest) == latest.size());
    CHECK(crowded.has_evicted(used_once));

    const Tokens larger_than_the_store = random_tokens(random, 2000, kLargeVocabulary);
    CHECK(cache.save(larger_than_the_store) == Store::Outcome::full);
    CHECK(cache.restore(shared) == shared.size());
    CHECK(cache.restore(pinned) == pinned.size());

    // Visit counts decay, so a month later the shared prefix gives way.
    crowded.now += 30 * 24 * 3600;
    crowded.flood(random, 40);
    CHECK(crowded.has_evicted(shared));

    // A pin is a file, so it outlives the index.
    unsynced.remove(cache.store.config().index());
    crowded.flood(random, 40);
    CHECK(cache.restore(pinned) == pinned.size());
}

TEST(a_long_finished_chat_gives_way_to_newer_prompts) {
    Random random(3);
    CrowdedCache crowded;
    Tokens chat;
    for (int turn = 0; turn < 20; ++turn) {
        chat = chat + random_tokens(random, 8, kLargeVocabulary);
        crowded.cache.serve(chat);
    }
    crowded.flood(random, 20);
    CHECK(crowded.has_evicted(chat));
}

// Records the largest size that a folder has. It is at its fullest just before a new file is renamed into place, while
// that file's writer holds the lock.
struct PeakMeasuringFiles : UnsyncedFiles {
    Path folder;
    std::atomic<uint64_t> peak_bytes{0};

    void rename(const Path &from, const Path &to) override {
        peak_bytes = std::max<uint64_t>(peak_bytes, bytes_under(folder));
        Files::rename(from, to);
    }
};

TEST(the_cap_is_hard_under_several_writers) {
    constexpr uint64_t kCapBytes = 400'000;
    constexpr unsigned kWriters = 4;
    const TemporaryFolder folder;
    PeakMeasuringFiles files;
    files.folder = folder.path;
    const std::atomic<int> &n_warnings = count_warnings();

    const auto serve_prompts = [&](unsigned seed) {
        Random random(seed);
        ToyCache cache(store_config(folder.path, kCapBytes, files));
        cache.token_bytes = 1500;
        for (int i = 0; i < 60; ++i) {
            const size_t length = 1 + random() % 40;
            cache.serve(random_tokens(random, length, /*vocabulary_size=*/2));
        }
    };
    std::vector<std::thread> writers;
    writers.reserve(kWriters);
    for (unsigned seed = 0; seed < kWriters; ++seed) {
        writers.emplace_back(serve_prompts, seed);
    }
    for (std::thread &writer : writers) {
        writer.join();
    }

    CHECK(files.peak_bytes <= kCapBytes);
    CHECK(files.peak_bytes > kCapBytes / 2); // Otherwise the cap was never tested.
    CHECK(bytes_under(folder.path) <= kCapBytes);
    CHECK(n_warnings == 0);
    CHECK(ToyCache(store_config(folder.path, kCapBytes)).repairs() == 0);
}

TEST(purge_touches_only_its_own_files) {
    Random random(2);
    const TemporaryFolder folder;
    const ToyCache cache(store_config(folder.path));
    const Path store_folder = cache.store.config().folder();
    cache.save(random_tokens(random, 50, kLargeVocabulary));

    const std::string content = "mine";
    const std::vector<Path> foreign_files{folder.path / "notes.txt", store_folder / "photo.rec"};
    for (const Path &path : foreign_files) {
        unsynced.write(path, {content});
    }

    CHECK(store::purge(cache.store) == 8); // the root and seven chunks
    for (const Path &path : foreign_files) {
        CHECK(size_of(path) == content.size());
    }
    CHECK(list_folder(store_folder).size() == 2); // the index and photo.rec
}

} // namespace
} // namespace kvseq::test
