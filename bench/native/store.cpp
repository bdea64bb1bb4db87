#include "bench.h"
#include "fixtures/native/toy_cache.h"

#include <cmath>

namespace kvseq::bench {
namespace {

using namespace test;

// The share of prompt tokens that a store restores, over two weeks of requests: conversations that
// grow from one of a few system prompts, among bursts of prompts that never return.
double replay(uint64_t cap, double clock_speed) {
    constexpr int kRequests = 2500;
    constexpr double kSeconds = 14 * 24 * 3600;
    Random random(1);
    const TemporaryFolder folder;
    UnsyncedFiles files;
    double now = 0;
    ToyCache cache({folder.path, cap, &files, [&] { return now * clock_speed; }});
    cache.token_bytes = 1000;
    std::vector<Tokens> systems(12), open(6);
    std::generate(systems.begin(), systems.end(), [&] { return random_tokens(random, 64, 50000); });
    double asked = 0, restored = 0;
    for (int request = 0; request < kRequests; ++request, now += kSeconds / kRequests) {
        Tokens prompt = random_tokens(random, 48, 50000);
        if (request % 100 >= 30) {
            Tokens &conversation = open[random() % open.size()];
            if (conversation.empty() || random() % 4 == 0) { // a few system prompts are far more common
                conversation =
                    systems[static_cast<size_t>(std::pow(uniform(random), 2) * static_cast<double>(systems.size()))];
            }
            prompt = conversation = conversation + random_tokens(random, 8, 50000);
        }
        asked += static_cast<double>(prompt.size());
        restored += static_cast<double>(cache.restore(prompt, Level::high, true));
        cache.save(prompt);
    }
    return 100 * restored / asked;
}

} // namespace

Json lookup() {
    Random random(1);
    const TemporaryFolder folder;
    UnsyncedFiles files;
    const ToyCache cache({folder.path, uint64_t{1} << 40, &files});
    const Tokens shared = random_tokens(random, 28, 50000),
                 prompt = shared + random_tokens(random, 36, 50000); // 8 chunks
    cache.save(prompt);
    Json rows = Json::array();
    size_t n_chunks = 8;
    for (const size_t wanted : {1000, 100000}) {
        for (; n_chunks < wanted; n_chunks += 50) { // all of them fork from the prompt's own path
            cache.save(shared + random_tokens(random, 396, 50000));
        }
        const double seconds = best_seconds(
            200, [&] { CHECK(cache.store.match(cache.root, prompt, {Level::high}).length() == prompt.size()); });
        rows.push_back({{"chunks", store::take_inventory(cache.store).n_chunks}, {"lookup ms", 1e3 * seconds}});
        rows.back()["ratio"] = 1e3 * seconds / rows[0]["lookup ms"].get<double>();
    }
    return rows;
}

Json eviction() {
    count_warnings();
    Json rows = Json::array();
    for (const uint64_t cap : {1'000'000, 2'000'000, 4'000'000}) {
        // With a clock so fast that all earlier visits have decayed by the next, the policy is LRU.
        rows.push_back(
            {{"cap MB", cap / 1'000'000}, {"% reused", replay(cap, 1)}, {"% reused under LRU", replay(cap, 1e5)}});
    }
    return rows;
}

} // namespace kvseq::bench
