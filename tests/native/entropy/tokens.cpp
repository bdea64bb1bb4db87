// The coder of token ids, and the rANS under it.
#include "entropy/rans/wide.h"
#include "entropy/token_trie.h"
#include "fixtures/native/check.h"

#include <cmath>

namespace kvseq::test {
namespace {

TEST(wide_rans_is_within_six_bytes_of_the_entropy) {
    Random random(1);
    for (const size_t count : {0, 1, 2, 3, 100, 5000}) {
        std::vector<rans::Share> symbols(count);
        double bits = 0;
        for (rans::Share &symbol : symbols) {
            symbol.total = 1 + random() % (1U << random() % 25);
            symbol.start = random() % symbol.total;
            symbol.count = 1 + random() % (symbol.total - symbol.start);
            bits += std::log2(1.0 * symbol.total / symbol.count);
        }
        const Bytes coded = rans::encode_wide(symbols);
        CHECK(static_cast<double>(coded.size()) <= 1.005 * bits / 8 + 6);
        rans::WideDecoder stream(coded);
        for (const rans::Share &symbol : symbols) {
            CHECK(stream.peek(symbol.total) - symbol.start < symbol.count);
            stream.take(symbol);
        }
        stream.finish();
    }
}

TEST(repeated_tokens_cost_little_and_damage_is_safe) {
    Random random(2);
    Tokens tokens(600);
    std::generate(tokens.begin(), tokens.end(), [&] { return random() % (1U << random() % 22); });
    const size_t once = entropy::encode_tokens(tokens).size();
    for (size_t i = 0; i < 1200; ++i) {
        tokens.push_back(tokens[i]);
    }
    const Bytes coded = entropy::encode_tokens(tokens);
    CHECK(entropy::decode_tokens(coded, tokens.size()) == tokens && 10 * coded.size() < 11 * once);
    CHECK(entropy::decode_tokens(entropy::encode_tokens({}), 0).empty());
    CHECK(status_of([&] { entropy::decode_tokens(coded, 100); }) == KVSEQ_ERR_FORMAT);
    for (int i = 0; i < 40; ++i) {
        Bytes damaged = coded;
        damaged[random() % damaged.size()] ^= 1 << random() % 8;
        const kvseq_status status = status_of([&] { CHECK(entropy::decode_tokens(damaged, 5000) != tokens); });
        CHECK(status == KVSEQ_OK || status == KVSEQ_ERR_FORMAT);
    }
}

} // namespace
} // namespace kvseq::test
