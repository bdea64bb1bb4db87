#include "admin/manage.h"
#include "cache/root.h"
#include "support/fake_host.h"

namespace kvseq::test {
namespace {

Json run_action(const Settings &settings, const char *action) {
    return manage(settings, {action}, {/*load_tokenizer=*/{}, /*discard_calibration_files=*/[](const Path &) {}});
}

} // namespace

TEST(the_log_lists_requests_in_order_until_it_is_purged) {
    const TemporaryFolder folder;
    const Settings settings = settings_in(folder);
    CHECK(run_action(settings, "log").at("requests").empty());
    FakeHost(settings).read_and_save(random_tokens(300, 1));
    FakeHost(settings).read(random_tokens(400, 1));

    const Json requests = run_action(settings, "log").at("requests");
    CHECK(requests.size() == 2 && requests[0].at("reason") == "empty" && requests[1].at("tokens_restored") == 300);
    CHECK(requests[1].at("summary").get<std::string>().find("300 from disk") != std::string::npos);
    run_action(settings, "purge");
    CHECK(run_action(settings, "log").at("requests").empty());
}

TEST(the_trie_has_a_branch_for_each_run_of_tokens_between_forks) {
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder folder;
        const Settings settings = settings_in(folder);
        FakeHost(settings, kind).read_and_save(random_tokens(700, 1));
        for (const size_t n_shared : {100, 256, 600}) { // the second is where a chunk ends
            FakeHost(settings, kind).read_and_save(concatenate(random_tokens(n_shared, 1), Tokens(300, 'X')));
        }

        const Json trie = run_action(settings, "trie");
        std::set<std::pair<int, int>> spans;
        for (const Json &branch : trie.at("branches")) {
            spans.emplace(branch.at("begin"), branch.at("end"));
            const Json &parent = branch.at("parent");
            CHECK(branch.at("begin") ==
                  (parent.is_null() ? Json(0) : trie.at("branches").at(parent.get<size_t>()).at("end")));
        }
        const std::set<std::pair<int, int>> expected{{0, 100},   {100, 400}, {100, 256}, {256, 556},
                                                     {256, 600}, {600, 700}, {600, 900}};
        CHECK(spans == expected && trie.at("branches").size() == expected.size());
        for (const Json &entry : trie.at("entries")) {
            CHECK(trie.at("branches").at(entry.at("branch").get<size_t>()).at("end") == entry.at("tokens"));
        }
    }
}

TEST(a_list_marks_the_entries_under_an_approximate_root) {
    const TemporaryFolder folder;
    const Settings settings = settings_in(folder);
    FakeHost(settings).read_and_save(random_tokens(100, 1));
    CHECK(run_action(settings, "list").at("entries").at(0).at("approximate") == false);

    store::Record root = store::read_record(record_files(settings, store::Kind::root).at(0));
    Json description = describe_root(settings.store.open(), root.header.id);
    description["identity"]["approximate"] = true;
    root.payload = View(dump(description)).copy();
    CHECK(settings.store.open().replace(root));
    CHECK(run_action(settings, "list").at("entries").at(0).at("approximate") == true);
}

} // namespace kvseq::test
