// Many requests at once. Under ThreadSanitizer, these bring together all of a session's threads.
#include "support/fake_host.h"

#include "base/clock.h"

#include <thread>

namespace kvseq::test {
namespace {

// Each request goes on from a part of an earlier prompt, so that they share prefixes and fork everywhere.
std::vector<Tokens> random_chats(size_t count, unsigned seed) {
    Random random(seed);
    std::vector<Tokens> prompts{concatenate(random_tokens(280, 0), {'\n'})};
    while (prompts.size() < count) {
        Tokens prompt = prompts[random() % prompts.size()];
        if (random() % 3 == 0) {
            prompt.resize(1 + random() % prompt.size());
        }
        prompt = concatenate(prompt, FakeTokenizer().tokenize("user: "));
        prompt = concatenate(prompt, random_tokens(1 + random() % 150, random()));
        prompts.push_back(concatenate(prompt, {'\n'}));
    }
    return prompts;
}

} // namespace

TEST(session_holds_the_right_state_under_traffic_from_several_hosts) {
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        std::atomic<size_t> n_evaluated{0};
        std::atomic<size_t> n_asked{0};
        const auto serve = [&](unsigned seed) {
            FakeHost host(settings, kind);
            SeqId sequence = 0;
            for (const Tokens &prompt : random_chats(12, seed)) {
                n_evaluated += host.read(prompt, sequence, /*seconds=*/0.001);
                n_asked += prompt.size();
                CHECK(host.engine->holds(sequence, prompt));
                host.session.draft(sequence, prompt, 8);
                host.session.save(sequence, Prompt{prompt});
                host.session.store_size();
                sequence = 1 - sequence;
            }
        };
        std::thread other(serve, 1);
        serve(2);
        other.join();
        CHECK(n_evaluated < n_asked / 2);
    }
}

TEST(session_drafts_what_a_stored_prompt_went_on_with) {
    const TemporaryFolder folder;
    const Tokens stored = random_tokens(200, 1);
    FakeHost host(settings_in(folder));
    host.read_and_save(stored);
    host.session.flush(-1);

    const Tokens start = prefix_of(stored, 100);
    host.read(start, /*sequence=*/1);
    Tokens drafted;
    for (const Deadline deadline(60); drafted.empty() && !deadline.has_passed();) { // it reads them in the background
        drafted = host.session.draft(1, start, 3);
    }
    CHECK(concatenate(start, drafted) == prefix_of(stored, 103));
}

TEST(session_refuses_to_save_what_is_no_function_of_the_tokens) {
    const TemporaryFolder folder;
    const Settings settings = settings_in(folder);
    FakeHost host(settings);
    Tokens prompt = random_tokens(50, 1);
    host.read(prompt);
    CHECK(status_of([&] { host.session.save(0, Prompt{concatenate(prompt, {'a'})}); }) == KVSEQ_ERR_ARGUMENT);
    CHECK(status_of([&] { host.session.save(2, Prompt{prompt}); }) == KVSEQ_ERR_ARGUMENT);
    prompt[10] = -1;
    CHECK(status_of([&] { host.session.save(0, Prompt{prompt}); }) == KVSEQ_ERR_ARGUMENT);
    host.session.flush(-1);
    CHECK(record_files(settings, store::Kind::chunk).empty());
}

} // namespace kvseq::test
