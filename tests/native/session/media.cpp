// Images and audio in a prompt: their names, their positions, and what the cache does with their tokens.
#include "base/media.h"
#include "session/media_names.h"
#include "support/fake_host.h"

namespace kvseq::test {
namespace {

constexpr size_t kImageTokens = 300;

Tokens add_image(FakeHost &host, const std::string &id) {
    host.session.set_projector(host.settings.draft_model, "");
    return host.session.add_medium(0, {id.c_str(), kImageTokens, kImageTokens, nullptr});
}

Tokens prompt_with_image(FakeHost &host, const std::string &id, size_t n_before = 100) {
    return concatenate(concatenate(random_tokens(n_before, 1), add_image(host, id)), random_tokens(50, 2));
}

// Returns how many tokens a new host evaluates.
size_t show_after_a_restart(const Settings &settings, const std::string &id, EngineKind kind, size_t n_before = 100) {
    FakeHost host(settings, kind);
    const Tokens prompt = prompt_with_image(host, id, n_before);
    const size_t n_evaluated = host.read_and_save(prompt);
    CHECK(host.engine->holds(0, prompt));
    return n_evaluated;
}

// Two ids whose names share their first token, and no more.
std::pair<std::string, std::string> ids_that_start_alike(const Settings &settings) {
    const Digest projector = name_projector(FileDigests(settings.store.open()).of(settings.draft_model), "");
    std::map<int32_t, std::string> by_first_token;
    for (int number = 0;; ++number) {
        const std::string id = join(number);
        const Medium medium = name_medium(projector, {id.c_str(), kImageTokens, kImageTokens, nullptr});
        if (const auto [other, is_new] = by_first_token.try_emplace(medium.tokens[0], id); !is_new) {
            return {other->second, id};
        }
    }
}

// An image of 3 by 2 tokens under M-RoPE.
Medium grid_at(int32_t position) {
    Medium medium{medium_tokens(digest(std::string("grid")), 6), /*n_positions=*/3, {}};
    for (int32_t i = 0; i < 6; ++i) {
        medium.cells.push_back({position, position + i % 3, position + i / 3});
    }
    return medium;
}

std::vector<state::Cell> cells_of(const Buffer<uint8_t> &state, const state::Layout &layout) {
    std::vector<state::Cell> copy;
    state::change_cells(state, layout, [&](const std::vector<state::Cell> &cells) { copy = cells; });
    return copy;
}

TEST(an_image_is_restored_whole_and_another_misses) {
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        CHECK(show_after_a_restart(settings, "cat", kind) == 450);
        CHECK(show_after_a_restart(settings, "cat", kind) == 1);
        CHECK(show_after_a_restart(settings, "dog", kind) >= 350);
    }
}

TEST(a_prompt_that_ends_with_an_image_evaluates_all_of_it) {
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        for (const size_t n_expected : {100 + kImageTokens, kImageTokens}) {
            FakeHost host(settings_in(folder), kind);
            CHECK(host.read_and_save(concatenate(random_tokens(100, 1), add_image(host, "cat"))) == n_expected);
        }
    }
}

TEST(images_whose_names_start_alike_share_no_row) {
    // In the second case the row that they could share is the last of its chunk.
    for (const size_t n_before : {100, 255}) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        const auto [one, other] = ids_that_start_alike(settings);
        show_after_a_restart(settings, one, {}, n_before);
        const std::vector<Path> of_one = record_files(settings, store::Kind::chunk);

        CHECK(show_after_a_restart(settings, other, {}, n_before) == kImageTokens + 50);
        CHECK(!std::filesystem::exists(of_one.front()));
        CHECK(show_after_a_restart(settings, other, {}, n_before) == 1);
    }
}

TEST(a_medium_that_was_not_added_or_contradicts_itself_is_refused) {
    const TemporaryFolder folder;
    FakeHost host(settings_in(folder));
    const auto status_of_adding = [&](const kvseq_medium &medium) {
        return status_of([&] { host.session.add_medium(0, medium); });
    };
    CHECK(status_of_adding({"cat", 4, 4, nullptr}) == KVSEQ_ERR_ARGUMENT); // There is no projector yet.
    const Tokens prompt = prompt_with_image(host, "cat");
    const std::vector<int32_t> falling{5, 0, 0, 4, 0, 0, 4, 0, 0, 4, 0, 0};
    const std::vector<int32_t> level(12, 5);
    CHECK(status_of_adding({"", 4, 4, nullptr}) == KVSEQ_ERR_ARGUMENT);
    CHECK(status_of_adding({"cat", 4, 2, nullptr}) == KVSEQ_ERR_ARGUMENT);
    CHECK(status_of_adding({"cat", 4, 2, falling.data()}) == KVSEQ_ERR_ARGUMENT);
    CHECK(status_of_adding({"cat", 3, 3, nullptr}) == KVSEQ_ERR_MODEL);
    CHECK(status_of_adding({"cat", 4, 2, level.data()}) == KVSEQ_ERR_MODEL); // This model has no M-RoPE.

    CHECK(status_of([&] { host.read(prompt, /*sequence=*/1); }) == KVSEQ_ERR_ARGUMENT);
    host.read(prompt);
    CHECK(status_of([&] { host.session.save(0, Prompt{prefix_of(prompt, 200)}); }) == KVSEQ_ERR_ARGUMENT);
    const Tokens unnamed{'a', -1, -1, -1, -1, 'b'};
    host.read(unnamed);
    CHECK(status_of([&] { host.session.save(0, Prompt{unnamed}); }) == KVSEQ_ERR_ARGUMENT);
}

TEST(the_drafter_proposes_no_medium) {
    const TemporaryFolder folder;
    FakeHost host(settings_in(folder));
    const Tokens prompt = prompt_with_image(host, "cat");
    host.read(prompt);
    host.session.draft(0, prompt, 1); // From now on the drafter learns from each save.
    host.session.save(0, Prompt{prompt});
    host.session.flush(-1);
    const Tokens drafted = host.session.draft(0, prefix_of(prompt, 99), 8);
    CHECK(std::none_of(drafted.begin(), drafted.end(), is_media));
}

TEST(m_rope_cells_are_renumbered_both_ways) {
    // Tokens 0 and 1 are text, 2 to 7 an image at position 2, and 8 is text at 5. The image comes again, at 6.
    const Tokens image = grid_at(2).tokens;
    const Tokens prompt = concatenate(concatenate(concatenate({1, 2}, image), concatenate({3}, image)), {4});
    CHECK(status_of([&] { Positions(prompt, {grid_at(2)}); }) == KVSEQ_ERR_ARGUMENT);
    const Positions positions(prompt, {grid_at(2), grid_at(6)});
    CHECK(positions.whole(5) == 2 && positions.whole(8) == 8);
    CHECK(positions.next_position(8) == 5 && positions.end_position(8) == 3 && positions.next_position(16) == 10);
    CHECK(positions.count_before(3) == 8 && positions.count_before(6) == 9 && positions.count_before(12) == 18);

    state::Layout layout;
    layout.shape.tensors.assign(2, {state::kTypeF16, 2});
    layout.extras = state::Extras::position_and_token;
    const state::Built built = state::build(layout.for_range(0, prompt, 2, prompt.size()));
    positions.number_for_host(built.bytes, layout, /*first=*/2);
    const std::vector<state::Cell> cells = cells_of(built.bytes, layout);
    CHECK(cells[4].position == 2 && cells[4].x == 3 && cells[4].y == 3 && cells[4].token == state::kNoCellToken);
    CHECK(cells[13].position == 9 && cells[13].x == 9 && cells[13].token == 4);

    // llama.cpp may keep its cells in any order.
    state::change_cells(built.bytes, layout,
                        [](std::vector<state::Cell> &all) { std::reverse(all.begin(), all.end()); });
    positions.number_as_text(built.bytes, layout);
    const state::Parsed parsed = state::parse(built.bytes.view());
    CHECK(parsed.kv && parsed.kv->begin == 2 && parsed.kv->cells[0] == 13 && parsed.kv->cells[4] == 9);
    CHECK(status_of([&] { positions.number_as_text(built.bytes, layout); }) == KVSEQ_ERR_LLAMA);
}

} // namespace
} // namespace kvseq::test
