#include "admin/stats.h"
#include "admin/verify.h"
#include "cache/counters.h"
#include "support/fake_host.h"

namespace kvseq::test {

TEST(stats_count_hits_misses_and_restored_tokens) {
    const TemporaryFolder folder;
    const Settings settings = settings_in(folder);
    const Tokens prompt = random_tokens(300, 1);
    FakeHost(settings).read_and_save(prompt);
    {
        FakeHost restarted(settings);
        restarted.read(prompt);
        restarted.read(concatenate(prompt, {'a'})); // the sequence holds nearly all of it: neither a hit nor a miss
    }
    const Json stats = report_stats(settings.store);
    CHECK(stats.at("misses") == 1 && stats.at("hits") == 1 && stats.at("tokens_restored") == prompt.size() - 1);
    CHECK(stats.at("entries") == 1 && stats.at("tokens") == prompt.size());
    CHECK(stats.at("requests") == 3 && stats.at("prompt_tokens") == 901 && stats.at("tokens_evaluated") == 302);
    CHECK(stats.at("tokens_from_memory") == 300 && stats.at("token_hit_rate") == 599.0 / 901);
    CHECK(verify_store(settings.store).at("repairs").empty());
}

TEST(the_token_hit_rate_leaves_out_what_an_earlier_release_restored) {
    const TemporaryFolder folder;
    const Settings settings = settings_in(folder);
    store::Visit earlier;
    earlier.add[counters::kTokensRestored] = 5000;
    settings.store.open().change([](store::Transaction &) {});
    settings.store.open().record({earlier});
    CHECK(report_stats(settings.store).at("tokens_restored") == 5000);
    CHECK(report_stats(settings.store).at("token_hit_rate").is_null());

    const Tokens prompt = random_tokens(300, 1);
    FakeHost(settings).read_and_save(prompt);
    FakeHost(settings).read(prompt);
    CHECK(report_stats(settings.store).at("token_hit_rate") == 299.0 / 600);
}

TEST(stats_give_the_bytes_of_each_model_in_each_tier) {
    const TemporaryFolder folder;
    Settings settings = settings_in(folder);
    FakeHost(settings).read_and_save(random_tokens(600, 1));
    settings.cache.name_space = "the same model";
    FakeHost(settings).read_and_save(random_tokens(600, 2));
    settings.model.path = settings.draft_model;
    settings.store.max_raw_bytes = 0;
    FakeHost(settings).read_and_save(random_tokens(600, 3));

    const Json stats = report_stats(settings.store);
    CHECK(stats.at("models").size() == 2 && stats.at("hot_bytes") > 0);
    for (const Json &model : stats.at("models")) {
        const bool is_raw = model.at("hot_tokens") == 1200;
        CHECK(model.at("hot_bytes") == (is_raw ? stats.at("hot_bytes") : Json(0)));
        CHECK((model.at("compressed_bytes") == 0) == is_raw);
    }
}

} // namespace kvseq::test
