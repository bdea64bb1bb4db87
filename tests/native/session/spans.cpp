// Approximate reuse finds the stored spans of a prompt, and keeps what is computed on them apart.
#include "fixtures/native/check.h"
#include "store/inventory.h"
#include "support/fake_host.h"

namespace kvseq::test {

TEST(session_reuses_shuffled_spans_and_stores_only_what_is_new) {
    for (const Access access : {Access::whole_sequences, Access::ranges}) {
        const TemporaryFolder folder;
        Settings exact = settings_in(folder);
        exact.cache.level = Level::high;
        Settings approximate = exact;
        approximate.cache.reuse_edits = true;
        const EngineKind kind{Family::plain, access};

        const Tokens a = random_tokens(300, 1);
        const Tokens b = random_tokens(400, 2);
        const Tokens c = random_tokens(200, 3);
        FakeHost(exact, kind).read_and_save(concatenate(a, b));

        // Each span costs a margin, and the prompt its tail. A letter or two may match by chance.
        const Tokens shuffled = concatenate(concatenate(b, c), a);
        CHECK(FakeHost(approximate, kind).read_and_save(shuffled) <= c.size() + 3 * 16);
        CHECK(FakeHost(approximate, kind).read_and_save(concatenate(c, b)) <= 3 * 16);
        CHECK(store::take_inventory(exact.store.open()).n_tokens <= a.size() + b.size() + 16 + c.size());

        FakeHost strict(exact, kind);
        CHECK(strict.read(shuffled) > shuffled.size() - 3);
        CHECK(strict.engine->holds(0, shuffled, /*tolerance=*/0.5F));
    }
}

} // namespace kvseq::test
