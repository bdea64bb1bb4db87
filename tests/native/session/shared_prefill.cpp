// Requests that run at the same time prefill their common prefix once.
#include "fixtures/native/check.h"
#include "support/fake_host.h"

namespace kvseq::test {
namespace {

// A prompt in a host that serves its sequences in turn, a batch at a time.
struct Turn {
    SeqId sequence;
    Tokens prompt;
    size_t n_held = 0;

    bool is_done() const { return n_held == prompt.size(); }

    void take(FakeHost &host) {
        constexpr size_t kBatchTokens = 100;
        const kvseq_step step = host.session.advance(sequence, n_held, /*seconds=*/0.001);
        if (!step.is_restoring) {
            n_held = std::min(step.stop, step.n_ready + kBatchTokens);
            host.engine->evaluate(sequence, prompt, {step.n_ready, n_held});
        }
    }
};

Settings sharing_in(const TemporaryFolder &folder) {
    Settings settings = settings_in(folder);
    settings.cache.shares_prefills = true;
    return settings;
}

// The first has begun to evaluate, and the second has just arrived.
std::pair<Turn, Turn> start_two(FakeHost &host, size_t n_shared) {
    const Tokens shared = random_tokens(n_shared, 1);
    Turn first{0, concatenate(shared, Tokens(40, 'X'))};
    Turn second{1, concatenate(shared, Tokens(50, 'Y'))};
    host.session.begin(0, Prompt{first.prompt}, 0);
    while (first.n_held == 0) {
        first.take(host);
    }
    host.session.begin(1, Prompt{second.prompt}, 0);
    return {first, second};
}

// Lets its lookup end, which is all that it can do before the other goes on.
void take_until_it_waits(Turn &turn, FakeHost &host) {
    CHECK(host.session.advance(turn.sequence, turn.n_held, /*seconds=*/60).is_restoring);
}

} // namespace

TEST(session_gives_a_waiting_request_an_exact_copy_of_the_prefix) {
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        FakeHost host(sharing_in(folder), kind);
        auto [first, second] = start_two(host, 700);
        take_until_it_waits(second, host);
        while (!first.is_done()) {
            first.take(host);
        }
        host.session.save(0, Prompt{first.prompt});
        host.session.begin(0, Prompt{}, 0); // The copy outlives the sequence that it came from.
        while (!second.is_done()) {
            second.take(host);
        }
        CHECK(host.engine->n_evaluated() == 700 + 40 + 50);
        CHECK(host.engine->holds(1, second.prompt));
        CHECK(host.session.end(1).at("tokens_from_memory") == 700);
    }
}

TEST(session_goes_on_alone_when_the_awaited_request_is_given_up) {
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        FakeHost host(sharing_in(folder), kind);
        auto [first, second] = start_two(host, 700);
        take_until_it_waits(second, host);
        host.session.save(0, Prompt{});
        while (!second.is_done()) {
            second.take(host);
        }
        CHECK(host.engine->n_evaluated() == first.n_held + second.prompt.size());
        CHECK(host.engine->holds(1, second.prompt));
    }
}

TEST(session_shares_no_prefill_unless_the_host_asks) {
    const TemporaryFolder folder;
    FakeHost host(settings_in(folder));
    auto [first, second] = start_two(host, 700);
    CHECK(!host.session.advance(second.sequence, 0, /*seconds=*/60).is_restoring);
}

} // namespace kvseq::test
