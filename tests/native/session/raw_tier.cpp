// New KV is stored raw, and compressed later without anything being lost, changed twice or evicted for it.
#include "store/raw_tier.h"
#include "admin/compact.h"
#include "cache/compaction.h"
#include "store/inventory.h"
#include "support/fake_host.h"

namespace kvseq::test {
namespace {

constexpr float kLossyTolerance = 0.3F;
constexpr uint64_t kRawChunkBytes = 36 << 10; // of a FakeEngine, in whole blocks

Settings lossy_settings_in(const TemporaryFolder &folder) {
    Settings settings = settings_in(folder);
    settings.cache.level = Level::high;
    return settings;
}

// Prompts with different first tokens share nothing.
Tokens prompt_of(int32_t first_token, size_t n_tokens) {
    return concatenate({first_token}, random_tokens(n_tokens - 1, first_token));
}

void compact_all(const Settings &settings) {
    compact_store(settings, [](CacheResources &, const CalibrationRequest &, Pool &, Progress &) {}, {});
}

store::RawTier tier_of(const Settings &settings) { return store::RawTier::of(settings.store.open()); }

std::map<Path, Bytes> chunk_contents(const Settings &settings) {
    std::map<Path, Bytes> contents;
    for (const Path &file : record_files(settings, store::Kind::chunk)) {
        contents[file] = InputFile(file).read_all().view().copy();
    }
    return contents;
}

size_t count_chunks(const Settings &settings, store::Coding coding) {
    const std::vector<Path> files = record_files(settings, store::Kind::chunk);
    return std::count_if(files.begin(), files.end(),
                         [&](const Path &file) { return store::read_header(file).coding == coding; });
}

// Whether a new host restores all of the prompt, with no value off by more than `tolerance`.
bool restores(const Settings &settings, const Tokens &prompt, float tolerance, EngineKind kind = {}) {
    FakeHost host(settings, kind);
    return host.read(prompt) == 1 && host.engine->holds(0, prompt, tolerance);
}

} // namespace

TEST(raw_tier_is_exact_until_it_is_compressed) {
    const Tokens prompt = random_tokens(kBatchTokens + 300, 1);
    for (const Access access : {Access::whole_sequences, Access::ranges}) {
        const TemporaryFolder folder;
        const Settings settings = lossy_settings_in(folder);
        const EngineKind kind{Family::plain, access};
        const Warnings warnings;
        FakeHost(settings, kind).read_and_save(prompt);
        CHECK(restores(settings, prompt, 0, kind));

        compact_all(settings);
        CHECK(tier_of(settings).bytes() == 0);
        CHECK(!restores(settings, prompt, 0, kind));
        CHECK(restores(settings, prompt, kLossyTolerance, kind));
        CHECK(warnings.empty());
    }
}

TEST(raw_tier_keeps_each_entry_at_the_level_that_it_was_saved_for) {
    const TemporaryFolder folder;
    const Settings lossless = settings_in(folder);
    const Settings lossy = lossy_settings_in(folder);
    const Tokens exact = prompt_of('A', 600);
    const Tokens inexact = prompt_of('B', 600);
    FakeHost(lossless).read_and_save(exact);
    FakeHost(lossy).read_and_save(inexact);
    CHECK(FakeHost(lossless).read(inexact) == inexact.size()); // although its bytes are raw

    compact_all(lossy);
    CHECK(restores(lossless, exact, 0));
    CHECK(FakeHost(lossless).read(inexact) == inexact.size());
}

TEST(raw_tier_continues_a_compressed_path_and_quantizes_no_token_twice) {
    const Tokens first_turn = random_tokens(700, 1);
    const Tokens both_turns = concatenate(first_turn, random_tokens(500, 2));
    for (const EngineKind kind : {kEngineKinds[0], kEngineKinds[1], kEngineKinds[2], kEngineKinds[3]}) {
        const TemporaryFolder folder;
        const Settings settings = lossy_settings_in(folder);
        FakeHost(settings, kind).read_and_save(first_turn);
        compact_all(settings);
        const std::map<Path, Bytes> before = chunk_contents(settings);

        FakeHost(settings, kind).read_and_save(both_turns);
        CHECK(count_chunks(settings, store::Coding::raw) == 3);
        CHECK(restores(settings, both_turns, kLossyTolerance, kind));

        compact_all(settings);
        CHECK(count_chunks(settings, store::Coding::predicted) == before.size() + 3);
        CHECK(restores(settings, both_turns, kLossyTolerance, kind));
        const std::map<Path, Bytes> after = chunk_contents(settings);
        CHECK(std::includes(after.begin(), after.end(), before.begin(), before.end()));
    }
}

TEST(raw_tier_compresses_the_coldest_entry_first_and_leaves_its_hot_prefix_raw) {
    const TemporaryFolder folder;
    Settings settings = lossy_settings_in(folder);
    settings.store.max_raw_bytes = 7 * kRawChunkBytes;
    const Tokens system_prompt = random_tokens(2 * codec::kChunkTokens, 1);
    const auto chat = [&](int32_t name) {
        return concatenate(system_prompt, prompt_of(name, 2 * codec::kChunkTokens));
    };
    FakeHost(settings).read_and_save(chat('A'));
    FakeHost(settings).read_and_save(chat('B'));
    FakeHost(settings).read(chat('A'));
    FakeHost(settings).read_and_save(chat('C'));

    CHECK(count_chunks(settings, store::Coding::independent) == 1);
    CHECK(restores(settings, chat('A'), 0));
    CHECK(restores(settings, chat('C'), 0));
    CHECK(!restores(settings, chat('B'), 0));
    CHECK(restores(settings, chat('B'), kLossyTolerance));

    compact_all(settings); // which changes the values that come before B's own
    for (const char name : {'A', 'B', 'C'}) {
        CHECK(restores(settings, chat(name), kLossyTolerance));
    }
}

TEST(raw_tier_stays_within_its_bound) {
    for (const uint64_t bound : {uint64_t{0}, kRawChunkBytes, 5 * kRawChunkBytes}) {
        const TemporaryFolder folder;
        Settings settings = lossy_settings_in(folder);
        settings.store.max_raw_bytes = bound;
        for (const size_t n_tokens : {200, 1000, 300, 3000, 100}) {
            const Tokens prompt = prompt_of(static_cast<int32_t>(n_tokens), n_tokens);
            FakeHost(settings).read_and_save(prompt);
            CHECK(tier_of(settings).bytes() <= bound);
            CHECK(restores(settings, prompt, kLossyTolerance));
        }
        CHECK((tier_of(settings).bytes() > 0) == (bound > 0));
    }
}

TEST(raw_tier_is_a_quarter_of_the_cap_by_default) {
    const TemporaryFolder folder;
    const Settings settings = settings_in(folder);
    FakeHost(settings).read_and_save(random_tokens(10, 1));
    CHECK(tier_of(settings).max_bytes() == settings.store.max_bytes / 4);
}

TEST(raw_tier_is_never_the_reason_for_an_eviction) {
    constexpr int32_t kPrompts = 24;
    const auto save_all = [](const Settings &settings) {
        for (int32_t name = 0; name < kPrompts; ++name) {
            FakeHost(settings).read_and_save(prompt_of(name + 100, 512));
            CHECK(store::take_inventory(settings.store.open()).usage <= settings.store.max_bytes);
        }
    };
    const TemporaryFolder roomy_folder;
    Settings compressed_at_once = lossy_settings_in(roomy_folder);
    compressed_at_once.store.max_raw_bytes = 0;
    save_all(compressed_at_once);

    const TemporaryFolder folder;
    Settings settings = lossy_settings_in(folder);
    settings.store.max_bytes = store::take_inventory(compressed_at_once.store.open()).usage + store::kMaxOverheadBytes;
    settings.store.max_raw_bytes = settings.store.max_bytes;
    save_all(settings);
    CHECK(store::take_inventory(settings.store.open()).n_tokens == size_t{512} * kPrompts);
}

TEST(raw_tier_makes_room_for_a_writer_that_stores_nothing_raw) {
    const TemporaryFolder folder;
    Settings settings = lossy_settings_in(folder);
    settings.store.max_raw_bytes = settings.store.max_bytes;
    FakeHost(settings).read_and_save(prompt_of('A', 4096));

    settings.store.max_bytes = store::take_inventory(settings.store.open()).usage + 3 * kRawChunkBytes;
    settings.store.max_raw_bytes = 0;
    settings.store.is_warming = true; // so that it may evict
    FakeHost(settings).read_and_save(prompt_of('B', 2048));
    CHECK(store::take_inventory(settings.store.open()).n_tokens == 4096 + 2048);
}

TEST(raw_tier_can_be_compressed_under_a_host_that_reads_it) {
    const Tokens prompt = random_tokens(3 * kBatchTokens, 1);
    for (const Access access : {Access::whole_sequences, Access::ranges}) {
        const TemporaryFolder folder;
        const Settings settings = lossy_settings_in(folder);
        const EngineKind kind{Family::plain, access};
        FakeHost host(settings, kind);
        host.read_and_save(prompt);
        host.session.flush(/*seconds=*/-1);

        const Warnings warnings;
        std::atomic<bool> is_done{false};
        std::thread other_process([&] {
            compact_all(settings);
            is_done = true;
        });
        for (bool is_last = false; !is_last;) {
            is_last = is_done;
            host.read({'?', '!'}); // which empties the sequence
            CHECK(host.read(prompt) == 1);
            CHECK(host.engine->holds(0, prompt, kLossyTolerance));
        }
        other_process.join();
        CHECK(!host.engine->holds(0, prompt));
        CHECK(warnings.empty());
    }
}

TEST(raw_tier_loses_only_a_damaged_chunk_and_what_follows_it_when_it_is_compressed) {
    const TemporaryFolder folder;
    const Settings settings = lossy_settings_in(folder);
    const Tokens prompt = random_tokens(4 * codec::kChunkTokens, 1);
    FakeHost(settings).read_and_save(prompt);
    const Path third = record_files(settings, store::Kind::chunk).at(2);
    Bytes bytes = InputFile(third).read_all().view().copy();
    bytes.back() ^= 1;
    real_files().write(third, {bytes});

    const Warnings warnings;
    compact_all(settings);
    CHECK(!warnings.empty());
    CHECK(tier_of(settings).bytes() == 0);
    CHECK(restores(settings, prefix_of(prompt, 2 * codec::kChunkTokens), kLossyTolerance));
    CHECK(record_files(settings, store::Kind::chunk).size() == 2);
}

// The checksums are right, so only the reader's own checks stand between these bytes and the codec.
TEST(raw_tier_survives_any_wrong_byte_in_what_describes_a_chunk) {
    const Tokens prompt = random_tokens(40, 1);
    const Warnings warnings;
    for (size_t offset = 0, n_described = 1; offset < n_described; ++offset) {
        const TemporaryFolder folder;
        const Settings settings = lossy_settings_in(folder);
        FakeHost(settings).read_and_save(prompt);
        const Path file = record_files(settings, store::Kind::chunk).front();
        store::Record record = store::read_record(file);
        n_described = record.payload.size() - record.header.raw_bytes;
        record.payload[offset] ^= offset % 2 == 0 ? 0x01 : 0x50;
        real_files().write(file, {record.framing(), record.payload});

        for (const float tolerance : {0.0F, kLossyTolerance}) {
            FakeHost host(settings);
            host.read(prompt);
            CHECK(host.engine->holds(0, prompt, tolerance));
            compact_all(settings);
        }
        CHECK(tier_of(settings).bytes() == 0);
    }
}

TEST(raw_tier_steps_aside_for_a_slow_disk) {
    const TemporaryFolder folder;
    const Settings settings = lossy_settings_in(folder);
    FakeHost(settings).read_and_save(prompt_of('A', 300));
    const store::Store store = settings.store.open();
    store.record({store::note_slow_disk(store.config())});
    FakeHost(settings).read_and_save(prompt_of('B', 300));
    CHECK(count_chunks(settings, store::Coding::raw) == 2);
    CHECK(count_chunks(settings, store::Coding::predicted) == 2);
}

} // namespace kvseq::test
