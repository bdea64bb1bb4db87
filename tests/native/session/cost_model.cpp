#include "session/cost_model.h"

#include "fixtures/native/check.h"

namespace kvseq::test {

TEST(session_restores_only_what_is_sooner_than_prefill) {
    CostModel costs(/*probe_seconds_per_token=*/1);
    CHECK(costs.is_worth_restoring(/*n_gained=*/100, /*decoding_work=*/1000));
    CHECK(!costs.is_worth_restoring(/*n_gained=*/10, /*decoding_work=*/1000));

    costs.note_prefill(1000, /*seconds=*/1);
    costs.note_restore(1000, /*decoding_work=*/1000, /*seconds=*/1.5);
    CHECK(!costs.is_worth_restoring(1000, 1000));
    costs.note_prefill(kMinTimedTokens - 1, /*seconds=*/100); // too few to count
    CHECK(!costs.is_worth_restoring(1000, 1000));
    costs.discount_restore();
    CHECK(costs.is_worth_restoring(1000, 1000));
}

} // namespace kvseq::test
