#include "session/cost_model.h"

#include "fixtures/native/check.h"

namespace kvseq::test {

TEST(session_restores_only_what_is_sooner_than_prefill) {
    CostModel costs(/*probe_seconds_per_token=*/1);
    CHECK(costs.is_worth_restoring(/*n_gained=*/100, {/*compressed=*/1000}));
    CHECK(!costs.is_worth_restoring(/*n_gained=*/10, {/*compressed=*/1000}));

    costs.note_prefill(1000, /*seconds=*/1);
    costs.note_restore(1000, {/*compressed=*/1000}, /*seconds=*/1.5);
    CHECK(!costs.is_worth_restoring(1000, {1000}));
    costs.note_prefill(kMinTimedTokens - 1, /*seconds=*/100); // too few to count
    CHECK(!costs.is_worth_restoring(1000, {1000}));
    costs.discount_restore();
    CHECK(costs.is_worth_restoring(1000, {1000}));
}

TEST(session_takes_a_disk_for_slow_once_raw_chunks_restore_later_than_compressed_ones) {
    CostModel costs(/*probe_seconds_per_token=*/1);
    const DecodingWork raw{/*compressed=*/0, /*raw=*/1000};
    CHECK(!costs.shows_slow_disk(raw, /*seconds=*/1, /*typical_cost=*/0.001));
    CHECK(costs.shows_slow_disk(raw, /*seconds=*/1.5, /*typical_cost=*/0.001));
    CHECK(!costs.shows_slow_disk({/*compressed=*/900, /*raw=*/100}, /*seconds=*/10, /*typical_cost=*/0.001));

    costs.note_restore(1000, {/*compressed=*/1000}, /*seconds=*/2);
    costs.note_restore(1000, raw, /*seconds=*/0.1); // says nothing of the codec
    CHECK(!costs.shows_slow_disk(raw, /*seconds=*/1.5, /*typical_cost=*/0.001));
    CHECK(costs.shows_slow_disk(raw, /*seconds=*/2.5, /*typical_cost=*/0.001));
}

} // namespace kvseq::test
