// A store that is used as a session uses it, but with a payload that can be checked: for each token,
// a hash of all the tokens up to it.
#pragma once

#include "base/log.h"
#include "check.h"
#include "store/admission.h"
#include "store/inventory.h"

#include <atomic>
#include <cstdlib>

namespace kvseq::test {

class TemporaryFolder {
  public:
    TemporaryFolder() {
        std::string name = (std::filesystem::temp_directory_path() / "kvseq-test-XXXXXX").string();
        CHECK(mkdtemp(name.data()));
        path = name;
    }
    ~TemporaryFolder() {
        std::error_code ignored;
        std::filesystem::remove_all(path, ignored);
    }
    TemporaryFolder(const TemporaryFolder &) = delete;
    TemporaryFolder &operator=(const TemporaryFolder &) = delete;

    Path path;
};

// Spares tests that never lose power the wait for the disk.
struct UnsyncedFiles : Files {
    void sync(const Path &) override {}
    void sync_with(const Path &, const std::function<void()> &) override {}
};
inline UnsyncedFiles unsynced;

struct ToyCache {
    store::Store store;
    uint32_t chunk_tokens = 8;
    size_t token_bytes = 8;
    Digest root = digest(std::string("root"));

    explicit ToyCache(store::Config config) : store(std::move(config)) {}

    Bytes payload(const Tokens &tokens, size_t begin, size_t end) const {
        Bytes bytes((end - begin) * token_bytes);
        for (size_t t = begin; t < end; ++t) {
            put(&bytes[(t - begin) * token_bytes], checksum({tokens.data(), (t + 1) * sizeof(int32_t)}));
        }
        return bytes;
    }

    store::Store::Outcome save(const Tokens &tokens, Level level = Level::high) const {
        store::Store::Outcome outcome = store::Store::Outcome::stale;
        Digest contested;
        for (int tries = 0; outcome == store::Store::Outcome::stale && tries < 20; ++tries) {
            if (!store.read(root) && !store.replace({{store::Kind::root, Level::lossless, root}, {}})) {
                return store::Store::Outcome::full;
            }
            const store::Match match = store.match(root, tokens, {level});
            std::vector<store::Record> chain;
            for (uint32_t begin = match.length(); begin < tokens.size(); begin = chain.back().header.end()) {
                const size_t end = std::min(tokens.size(), round_up(begin + 1, chunk_tokens));
                const Digest parent = !chain.empty()       ? chain.back().header.id
                                      : match.path.empty() ? root
                                                           : match.path.back().id;
                const Tokens own(&tokens[begin], tokens.data() + end);
                chain.push_back({{store::Kind::chunk, level, {}, parent, {}, {}, begin, own.size() * 100, own},
                                 payload(tokens, begin, end)});
                chain.back().name();
                chain.back().header.id = store.unused_name(chain.back().header.id);
            }
            std::vector<Digest> keys;
            for (const store::Record &record : chain) {
                keys.push_back(store::prefix_key(root, tokens, record.header.end()));
            }
            outcome = chain.empty() ? store::Store::Outcome::stored
                                    : store.append({chain, keys, 0, chain[0].header.edge() == contested});
            contested = chain.empty() ? Digest() : chain[0].header.edge();
            if (outcome == store::Store::Outcome::full) {
                store.refuse(keys);
            }
        }
        return outcome;
    }

    // How many tokens came back. Whatever comes back must be right.
    size_t restore(const Tokens &tokens, Level level = Level::high, bool visit = false) const {
        const store::Match match = store.match(root, tokens, {level});
        for (const store::Link &link : match.path) {
            const auto record = store.read(link.id);
            if (!record || record->header.end() < link.end) {
                return link.begin;
            }
            const Bytes expected = payload(tokens, link.begin, link.end);
            CHECK(record->header.level <= level &&
                  std::equal(expected.begin(), expected.end(), record->payload.begin()));
        }
        if (visit) {
            store.record({{match.path, {}, {}}});
        }
        return match.length();
    }

    size_t remove(const store::Link &link) const {
        return store::remove(store, link.id, link.end, [&](const store::Record &record, uint32_t count) {
            return View(record.payload.data(), count * token_bytes).copy();
        });
    }

    size_t repairs() const {
        return store::verify(store, [](const store::Record &) {}).repairs.size();
    }
};

// With few kinds of token, prompts share prefixes of every length.
inline Tokens random_tokens(Random &random, size_t count, uint32_t kinds) {
    Tokens tokens(count);
    std::generate(tokens.begin(), tokens.end(), [&] { return random() % kinds; });
    return tokens;
}

inline Tokens operator+(Tokens a, const Tokens &b) {
    a.insert(a.end(), b.begin(), b.end());
    return a;
}

// Of files and folders, as `du --apparent-size` counts them.
inline uint64_t bytes_under(const Path &folder) {
    uint64_t sum = size_of(folder);
    for (const Path &path : list_folder(folder)) {
        sum += std::filesystem::is_directory(path) ? bytes_under(path) : size_of(path);
    }
    return sum;
}

// Counts warnings, in place of printing them.
inline std::atomic<int> &count_warnings() {
    static std::atomic<int> count;
    set_log_handler([](kvseq_log_level, const char *, void *) { ++count; }, nullptr);
    return count;
}

} // namespace kvseq::test
