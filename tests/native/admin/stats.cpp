#include "admin/stats.h"
#include "admin/verify.h"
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
    CHECK(verify_store(settings.store).at("repairs").empty());
}

} // namespace kvseq::test
