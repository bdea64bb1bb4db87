// A hit is proved by counting the tokens evaluated, and by comparing the state with what those tokens should give.
#include "support/fake_host.h"

namespace kvseq::test {

TEST(session_evaluates_only_the_last_token_after_a_restart) {
    const Tokens prompt = random_tokens(codec::kSegmentTokens + 300, 1);
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        const Warnings warnings;
        CHECK(FakeHost(settings, kind).read_and_save(prompt) == prompt.size());
        for (const double seconds : {-1.0, 0.001}) { // a host that blocks, and one that polls
            FakeHost restarted(settings, kind);
            CHECK(restarted.read(prompt, /*sequence=*/1, seconds) == 1);
            CHECK(restarted.engine->holds(1, prompt));
        }
        CHECK(warnings.empty());
    }
}

TEST(session_restores_a_fork_as_far_as_the_model_can_rewind) {
    const FakeTokenizer tokenizer;
    const Tokens system_prompt = concatenate(random_tokens(300, 1), {'\n'});
    const Tokens question = tokenizer.tokenize("user: the same start, and then ");
    const Tokens shared = concatenate(system_prompt, question);
    const Tokens first = concatenate(shared, Tokens(200, 'x'));
    const Tokens second = concatenate(shared, Tokens(200, 'y'));
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        FakeHost(settings, kind).read_and_save(first);
        FakeHost restarted(settings, kind);
        const size_t n_restored = kind.family == Family::plain ? shared.size() : system_prompt.size();
        CHECK(restarted.read(second) == second.size() - n_restored);
        CHECK(restarted.engine->holds(0, second));
    }
}

TEST(session_waits_for_a_save_that_is_under_way) {
    const Tokens prompt = random_tokens(3000, 1);
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        FakeHost host(settings_in(folder), kind);
        host.read_and_save(prompt, /*sequence=*/0);
        CHECK(host.read(prompt, /*sequence=*/1) == 1);
        CHECK(host.engine->holds(1, prompt));
    }
}

TEST(session_misses_whatever_the_kv_depends_on_has_changed) {
    const TemporaryFolder folder;
    const Settings settings = settings_in(folder);
    const Tokens prompt = random_tokens(300, 1);
    FakeHost(settings).read_and_save(prompt);

    CHECK(FakeHost(settings, {}, /*build=*/1).read(prompt) == prompt.size());
    for (const auto &[name, value] : std::map<std::string, std::string>{{"namespace", "another"},
                                                                        {"rope-freq-base", "500000"},
                                                                        {"cache-type-k", "q8_0"},
                                                                        {"lora", settings.draft_model},
                                                                        {"model", settings.draft_model}}) {
        Settings changed = settings;
        changed.set(name, value);
        CHECK(FakeHost(changed).read(prompt) == prompt.size());
    }

    FakeHost host(settings);
    host.request_options.emplace(settings.model, settings.cache).name_space = "another";
    CHECK(host.read(prompt, /*sequence=*/0) == prompt.size());
    host.request_options.reset();
    CHECK(host.read(prompt, /*sequence=*/1) == 1);
}

TEST(session_never_serves_a_worse_level_than_was_asked_for) {
    const TemporaryFolder folder;
    Settings lossy = settings_in(folder);
    lossy.cache.level = Level::high;
    lossy.store.max_raw_bytes = 0;
    const Tokens prompt = random_tokens(600, 1);
    FakeHost(lossy).read_and_save(prompt);

    FakeHost same_level(lossy);
    CHECK(same_level.read(prompt) == 1);
    CHECK(same_level.engine->holds(0, prompt, /*tolerance=*/0.3F));
    CHECK(!same_level.engine->holds(0, prompt));
    CHECK(FakeHost(settings_in(folder)).read(prompt) == prompt.size());
}

TEST(session_restores_up_to_a_damaged_chunk_and_stores_the_rest_again) {
    const Tokens prompt = random_tokens(4 * codec::kChunkTokens, 1);
    for (const Access access : {Access::whole_sequences, Access::ranges}) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        const EngineKind kind{Family::plain, access};
        FakeHost(settings, kind).read_and_save(prompt);
        const Path third = record_files(settings, store::Kind::chunk).at(2);
        Bytes bytes = InputFile(third).read_all().view().copy();
        bytes[bytes.size() - 100] ^= 1;
        real_files().write(third, {bytes});

        const Warnings warnings;
        {
            FakeHost restarted(settings, kind);
            CHECK(restarted.read_and_save(prompt) == 2 * codec::kChunkTokens);
            CHECK(restarted.engine->holds(0, prompt));
        }
        CHECK(!warnings.empty());
        CHECK(FakeHost(settings, kind).read(prompt) == 1);
    }
}

TEST(session_goes_back_to_an_earlier_checkpoint_if_the_last_is_lost) {
    const Tokens system_prompt = concatenate(random_tokens(300, 1), {'\n'});
    const Tokens prompt = concatenate(system_prompt, random_tokens(100, 2));
    for (const Access access : {Access::whole_sequences, Access::ranges}) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        const EngineKind kind{Family::hybrid, access};
        FakeHost(settings, kind).read_and_save(prompt);
        const std::vector<Path> checkpoints = record_files(settings, store::Kind::checkpoint);
        real_files().remove(checkpoints.at(checkpoints.size() - 2)); // the one before the last token

        const Warnings warnings;
        FakeHost restarted(settings, kind);
        CHECK(restarted.read(prompt) == prompt.size() - system_prompt.size());
        CHECK(restarted.engine->holds(0, prompt));
    }
}

TEST(session_asks_a_polling_host_for_room_once) {
    const Tokens prompt = random_tokens(1000, 1);
    for (const bool frees_room : {true, false}) {
        const TemporaryFolder folder;
        FakeHost host(settings_in(folder), {Family::plain, Access::ranges});
        host.read_and_save(prompt, /*sequence=*/0);
        host.engine->set_capacity(prompt.size() + 2 * codec::kChunkTokens);

        const Warnings warnings;
        host.session.begin(1, Prompt{prompt}, 0);
        int n_requests_for_room = 0;
        kvseq_step step{};
        do {
            step = host.session.advance(1, 0, /*seconds=*/0.001);
            if (step.needs_room) {
                ++n_requests_for_room;
            }
            if (step.needs_room && frees_room) {
                host.engine->truncate(0, 0);
            }
        } while (step.is_restoring);
        CHECK(n_requests_for_room == 1);
        CHECK(step.n_ready == (frees_room ? prompt.size() - 1 : 2 * codec::kChunkTokens));
        CHECK(host.engine->holds(1, prefix_of(prompt, step.n_ready)));
        CHECK(warnings.mention("not restored in full") == !frees_room);
    }
}

TEST(session_can_drop_a_restore_at_any_step) {
    const TemporaryFolder folder;
    const Tokens prompt = random_tokens(codec::kSegmentTokens + 300, 1);
    const Tokens other = random_tokens(50, 2);
    FakeHost host(settings_in(folder), {Family::plain, Access::ranges});
    host.read_and_save(prompt);
    host.session.flush(-1);
    for (const size_t n_wanted : {0, 1, 4096}) {
        host.session.begin(1, Prompt{prompt}, 0);
        do {
            host.session.advance(1, 0, /*seconds=*/0);
        } while (host.engine->length(1) < n_wanted);
        host.session.begin(1, Prompt(), 0);
        CHECK(host.engine->length(1) == 0);
    }
    CHECK(host.read(other, /*sequence=*/1) == other.size());
    CHECK(host.engine->holds(1, other));
}

TEST(session_restores_a_draft_model_or_catches_it_up) {
    const Tokens prompt = random_tokens(700, 1);
    for (const bool was_saved_with_draft : {true, false}) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        {
            FakeHost host(settings);
            if (was_saved_with_draft) {
                host.attach_draft_model();
            }
            host.read_and_save(prompt);
        }
        FakeHost restarted(settings);
        restarted.attach_draft_model();
        CHECK(restarted.read(prompt) == 1);
        CHECK(restarted.draft_engine->n_evaluated() == (was_saved_with_draft ? 1 : prompt.size()));
        CHECK(restarted.draft_engine->holds(0, prompt));
    }
}

} // namespace kvseq::test
