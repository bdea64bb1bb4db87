#include "fixtures/native/toy_cache.h"

#include <thread>

namespace kvseq::test {
namespace {

using store::Store;

TEST(the_trie_agrees_with_a_naive_search) {
    count_warnings();
    for (unsigned seed = 0; seed < 4; ++seed) {
        Random random(seed);
        const TemporaryFolder folder;
        const ToyCache cache({folder.path, 0, &unsynced});
        std::vector<std::pair<Tokens, Level>> saved;
        for (int step = 0; step < 250; ++step) {
            Tokens tokens = saved.empty() ? Tokens() : saved[random() % saved.size()].first;
            tokens.resize(random() % (tokens.size() + 1));
            tokens = tokens + random_tokens(random, 1 + random() % 20, 3);
            const auto level = static_cast<Level>(random() % 3);

            // A stored prefix serves its own level and worse ones. What it was appended to may be better
            // still, but that was itself saved at its own level.
            size_t expected = 0;
            for (const auto &[other, stored_at] : saved) {
                expected = std::max(expected, stored_at <= level ? common_prefix(tokens, other) : 0);
            }
            CHECK(cache.restore(tokens, level, step % 2) == expected);

            if (random() % 2) {
                CHECK(cache.save(tokens, level) == Store::Outcome::stored);
                saved.emplace_back(tokens, level);
            } else if (random() % 30 == 0) {
                unsynced.remove(cache.store.config().index());
            }
        }
        CHECK(cache.repairs() == 0);
    }
}

TEST(removing_an_entry_leaves_exactly_what_others_share) {
    for (unsigned seed = 0; seed < 6; ++seed) {
        Random random(seed);
        const TemporaryFolder folder;
        const ToyCache cache({folder.path, 0, &unsynced});
        std::vector<Tokens> kept;
        for (int32_t i = 0; i < 15; ++i) { // none is a prefix of another
            Tokens stem = kept.empty() ? Tokens() : kept[random() % kept.size()];
            stem.resize(stem.empty() ? 0 : random() % stem.size());
            kept.push_back(stem + random_tokens(random, random() % 20, 2) + Tokens{100 + i});
            cache.save(kept.back());
        }
        std::shuffle(kept.begin(), kept.end(), random);
        while (!kept.empty()) {
            const Tokens doomed = kept.back();
            kept.pop_back();
            CHECK(cache.remove(cache.store.match(cache.root, doomed, {Level::high}).path.back()) > 0);
            size_t shared = 0;
            for (const Tokens &other : kept) {
                CHECK(cache.restore(other) == other.size());
                shared = std::max(shared, common_prefix(doomed, other));
            }
            CHECK(cache.restore(doomed) == shared);
        }
        CHECK(store::take_inventory(cache.store).n_chunks == 0 && cache.repairs() == 0);
    }
}

TEST(a_shared_prefix_and_a_pin_outlive_a_flood) {
    count_warnings();
    Random random(1);
    const TemporaryFolder folder;
    double now = 1e9;
    ToyCache cache({folder.path, 600'000, &unsynced, [&] { return now += 60; }});
    cache.token_bytes = 1000;
    const Tokens pinned = random_tokens(random, 40, 1000), shared = random_tokens(random, 80, 1000),
                 once = random_tokens(random, 40, 1000);
    cache.save(pinned);
    store::pin(cache.store, cache.store.match(cache.root, pinned, {Level::high}).path.back().id, true);
    cache.save(once);
    for (int i = 0; i < 6; ++i) {
        const Tokens prompt = shared + random_tokens(random, 10, 1000);
        cache.restore(prompt, Level::high, true);
        cache.save(prompt);
    }
    unsynced.write(cache.store.config().marker(), {}); // a repair must keep the counts
    Tokens latest;
    for (int i = 0; i < 150; ++i) {
        CHECK(cache.save(latest = random_tokens(random, 40, 1000)) == Store::Outcome::stored);
        CHECK(bytes_under(folder.path) <= 600'000);
    }
    CHECK(cache.restore(latest) == 40 && cache.restore(once) < 8);
    CHECK(cache.save(random_tokens(random, 2000, 1000)) == Store::Outcome::full); // larger than the whole store
    CHECK(cache.restore(shared) == 80 && cache.restore(pinned) == 40);

    // Counts decay, so a month later it gives way. The pin is a file, and outlives the index.
    now += 30 * 24 * 3600;
    for (int i = 0; i < 40; ++i) {
        cache.save(random_tokens(random, 40, 1000));
    }
    CHECK(cache.restore(shared) < 8);
    unsynced.remove(cache.store.config().index());
    for (int i = 0; i < 40; ++i) {
        cache.save(random_tokens(random, 40, 1000));
    }
    CHECK(cache.restore(pinned) == 40);
}

TEST(a_long_finished_chat_gives_way_to_newer_prompts) {
    Random random(3);
    const TemporaryFolder folder;
    double now = 1e9;
    ToyCache cache({folder.path, 600'000, &unsynced, [&] { return now += 60; }});
    cache.token_bytes = 1000;
    Tokens chat;
    for (int turn = 0; turn < 20; ++turn) {
        chat = chat + random_tokens(random, 8, 1000);
        cache.restore(chat, Level::high, true);
        cache.save(chat);
    }
    for (int i = 0; i < 20; ++i) {
        cache.save(random_tokens(random, 40, 1000));
    }
    CHECK(cache.restore(chat) < 8);
}

TEST(the_cap_is_hard_under_several_writers) {
    constexpr uint64_t kCap = 400'000;
    const TemporaryFolder folder;
    // A file is at its fullest just before it is renamed into place, while its writer has the lock.
    struct Watched : UnsyncedFiles {
        Path top;
        std::atomic<uint64_t> peak{0};
        void rename(const Path &from, const Path &to) override {
            peak = std::max<uint64_t>(peak, bytes_under(top));
            Files::rename(from, to);
        }
    } files;
    files.top = folder.path;
    const std::atomic<int> &warnings = count_warnings();
    std::vector<std::thread> threads;
    threads.reserve(4);
    for (unsigned seed = 0; seed < 4; ++seed) {
        threads.emplace_back([&, seed] {
            Random random(seed);
            ToyCache cache({folder.path, kCap, &files});
            cache.token_bytes = 1500;
            for (int i = 0; i < 60; ++i) {
                const Tokens tokens = random_tokens(random, 1 + random() % 40, 2);
                cache.restore(tokens, Level::high, true);
                cache.save(tokens);
            }
        });
    }
    for (std::thread &thread : threads) {
        thread.join();
    }
    CHECK(files.peak <= kCap && files.peak > kCap / 2 && bytes_under(folder.path) <= kCap);
    CHECK(warnings == 0 && ToyCache({folder.path, kCap, &unsynced}).repairs() == 0);
}

TEST(purge_touches_only_its_own_files) {
    Random random(2);
    const TemporaryFolder folder;
    const ToyCache cache({folder.path, 0, &unsynced});
    cache.save(random_tokens(random, 50, 1000));
    const std::vector<Path> foreign{folder.path / "notes.txt", cache.store.config().folder() / "photo.rec"};
    for (const Path &path : foreign) {
        unsynced.write(path, {std::string("mine")});
    }
    CHECK(store::purge(cache.store) == 8);
    CHECK(size_of(foreign[0]) == 4 && size_of(foreign[1]) == 4 &&
          list_folder(cache.store.config().folder()).size() == 3);
}

} // namespace
} // namespace kvseq::test
