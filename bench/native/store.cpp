// The store on synthetic prompts: the time of a lookup as it grows, and what its eviction policy keeps.
#include "bench.h"
#include "fixtures/native/toy_cache.h"

#include <array>
#include <cmath>

namespace kvseq::bench {
namespace {

// With a real model's vocabulary, random prompts share no prefix by chance.
constexpr uint32_t kSyntheticVocabulary = 50'000;

Tokens with_random_tokens(Tokens prefix, size_t count, test::Random &random) {
    const Tokens added = test::random_tokens(random, count, kSyntheticVocabulary);
    prefix.insert(prefix.end(), added.begin(), added.end());
    return prefix;
}

// Conversations that grow from a few system prompts, among bursts of prompts that never return.
class RequestTrace {
  public:
    RequestTrace() {
        for (Tokens &system_prompt : system_prompts_) {
            system_prompt = with_random_tokens({}, kSystemTokens, random_);
        }
    }

    Tokens next_prompt() {
        const Tokens one_off = with_random_tokens({}, kOneOffTokens, random_);
        const bool is_in_burst = n_requests_ % kBurstPeriod < kBurstLength;
        ++n_requests_;
        return is_in_burst ? one_off : next_turn();
    }

  private:
    static constexpr size_t kSystemPrompts = 12;
    static constexpr size_t kOpenConversations = 6;
    static constexpr size_t kSystemTokens = 64;
    static constexpr size_t kOneOffTokens = 48;
    static constexpr size_t kTurnTokens = 8;
    static constexpr uint32_t kMeanTurns = 4;
    static constexpr int kBurstPeriod = 100;
    static constexpr int kBurstLength = 30;

    Tokens next_turn() {
        Tokens &conversation = conversations_[random_() % kOpenConversations];
        if (conversation.empty() || random_() % kMeanTurns == 0) {
            // Squaring makes the first few system prompts far more common than the others.
            const double skewed = std::pow(test::uniform(random_), 2);
            conversation = system_prompts_[static_cast<size_t>(skewed * kSystemPrompts)];
        }
        conversation = with_random_tokens(conversation, kTurnTokens, random_);
        return conversation;
    }

    test::Random random_{1};
    std::array<Tokens, kSystemPrompts> system_prompts_;
    std::array<Tokens, kOpenConversations> conversations_;
    int n_requests_ = 0;
};

// Returns the percentage of prompt tokens that a store restores over two weeks of requests. The store's clock runs
// `clock_speed` times as fast as the trace's.
double percent_reused(uint64_t max_bytes, double clock_speed) {
    constexpr int kRequests = 2500;
    constexpr double kTraceSeconds = 14 * 24 * 3600;
    const test::TemporaryFolder folder;
    test::UnsyncedFiles files;
    double now = 0;
    store::Config config;
    config.directory = folder.path;
    config.max_bytes = max_bytes;
    config.files = &files;
    config.clock = [&] { return now * clock_speed; };
    test::ToyCache cache(config);
    cache.token_bytes = 1000;

    RequestTrace trace;
    size_t n_asked = 0;
    size_t n_restored = 0;
    for (int request = 0; request < kRequests; ++request) {
        const Tokens prompt = trace.next_prompt();
        n_asked += prompt.size();
        n_restored += cache.restore(prompt, Level::high, /*counts_visit=*/true);
        cache.save(prompt);
        now += kTraceSeconds / kRequests;
    }
    return 100 * static_cast<double>(n_restored) / static_cast<double>(n_asked);
}

} // namespace

Json lookup() {
    constexpr int kRuns = 200;
    constexpr size_t kPromptChunks = 8;
    constexpr size_t kForkChunks = 50;
    constexpr uint64_t kNoCap = uint64_t{1} << 40;
    const test::TemporaryFolder folder;
    test::UnsyncedFiles files;
    store::Config config;
    config.directory = folder.path;
    config.max_bytes = kNoCap;
    config.files = &files;
    const test::ToyCache cache(config);

    // Every other prompt forks from the measured one, in the middle of its fourth chunk.
    test::Random random(1);
    const size_t half_chunk = cache.chunk_tokens / 2;
    const Tokens shared = with_random_tokens({}, 4 * size_t{cache.chunk_tokens} - half_chunk, random);
    const Tokens prompt = with_random_tokens(shared, kPromptChunks * cache.chunk_tokens - shared.size(), random);
    cache.save(prompt);
    const auto look_up = [&] { CHECK(cache.store.match(cache.root, prompt, {Level::high}).length() == prompt.size()); };

    Json rows = Json::array();
    size_t n_chunks = kPromptChunks;
    double first_seconds = 0;
    for (const size_t n_wanted : {1000, 100'000}) {
        while (n_chunks < n_wanted) {
            cache.save(with_random_tokens(shared, kForkChunks * cache.chunk_tokens - half_chunk, random));
            n_chunks += kForkChunks;
        }
        const double seconds = best_seconds(kRuns, look_up);
        if (rows.empty()) {
            first_seconds = seconds;
        }
        rows.push_back({{"chunks", store::take_inventory(cache.store).n_chunks},
                        {"lookup ms", 1e3 * seconds},
                        {"ratio", seconds / first_seconds}});
    }
    return rows;
}

Json eviction() {
    constexpr uint64_t kMegabyte = 1'000'000;
    // With a clock so fast that all earlier visits have decayed by the next one, the policy is LRU.
    constexpr double kLruClockSpeed = 1e5;
    test::count_warnings(); // This keeps the warnings about a full store off the terminal.
    Json rows = Json::array();
    for (const uint64_t cap_mb : {1, 2, 4}) {
        rows.push_back({{"cap MB", cap_mb},
                        {"% reused", percent_reused(cap_mb * kMegabyte, /*clock_speed=*/1)},
                        {"% reused under LRU", percent_reused(cap_mb * kMegabyte, kLruClockSpeed)}});
    }
    return rows;
}

} // namespace kvseq::bench
