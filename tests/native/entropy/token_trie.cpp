// The coder of token ids.
#include "entropy/token_trie.h"

#include "fixtures/native/check.h"

namespace kvseq::test {
namespace {

TEST(repeated_tokens_cost_little_and_damage_is_safe) {
    Random random(2);
    Tokens passage(600);
    for (int32_t &token : passage) {
        const uint32_t limit = 1U << (random() % 22);
        token = static_cast<int32_t>(random() % limit);
    }
    Tokens tokens;
    for (int repeat = 0; repeat < 3; ++repeat) {
        tokens.insert(tokens.end(), passage.begin(), passage.end());
    }

    const Bytes coded = entropy::encode_tokens(tokens);
    CHECK(entropy::decode_tokens(coded, tokens.size()) == tokens);
    // The two repeats add less than a tenth.
    CHECK(10 * coded.size() < 11 * entropy::encode_tokens(passage).size());
    CHECK(entropy::decode_tokens(entropy::encode_tokens({}), /*max_tokens=*/0).empty());
    CHECK(status_of([&] { entropy::decode_tokens(coded, /*max_tokens=*/100); }) == KVSEQ_ERR_FORMAT);

    for (int trial = 0; trial < 40; ++trial) {
        const size_t bit = random() % 8;
        Bytes damaged = coded;
        damaged[random() % damaged.size()] ^= 1 << bit;
        const kvseq_status status =
            status_of([&] { CHECK(entropy::decode_tokens(damaged, /*max_tokens=*/5000) != tokens); });
        CHECK(status == KVSEQ_OK || status == KVSEQ_ERR_FORMAT);
    }
}

} // namespace
} // namespace kvseq::test
