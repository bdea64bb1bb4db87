#include "remote/publish.h"
#include "store/inventory.h"
#include "support/fake_host.h"

namespace kvseq::test {

TEST(session_fetches_what_another_store_has_published) {
    const Tokens prompt = random_tokens(700, 1);
    for (const EngineKind kind : kEngineKinds) {
        const TemporaryFolder publisher_folder;
        const TemporaryFolder reader_folder;
        Settings publisher = settings_in(publisher_folder);
        Settings reader = settings_in(reader_folder);
        publisher.set("shared", publisher_folder.path / "shared");
        reader.store.shared = publisher.store.shared;
        reader.store.shared_timeout = 600;

        FakeHost(publisher, kind).read_and_save(prompt);
        const store::Store store = publisher.store.open();
        const store::Row last = store::take_inventory(store).entries.at(0).last;
        const Digest last_chunk = last.kind == store::Kind::checkpoint ? last.parent : last.id;
        publish(publisher.store, store.path_to(last_chunk, prompt.size()), Level::lossless);

        FakeHost host(reader, kind);
        CHECK(host.read(prompt) == 1);
        CHECK(host.engine->holds(0, prompt));
    }
}

} // namespace kvseq::test
