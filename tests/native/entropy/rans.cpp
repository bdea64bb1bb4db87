// The interleaved rANS coder, and the wide one.
#include "entropy/rans/rans.h"

#include "entropy/rans/wide.h"
#include "entropy/tables.h"
#include "round_trip.h"

#include <algorithm>
#include <cmath>

namespace kvseq::test {
namespace {

// Gives a table in which each symbol in turn is all but certain, and then random tables from flat to very skewed.
std::vector<rans::Table> extreme_tables(Random &random) {
    std::vector<rans::Table> tables;
    for (size_t certain = 0; certain < rans::kAlphabetSize; ++certain) {
        std::array<double, rans::kAlphabetSize> weights{};
        weights[certain] = 1;
        tables.emplace_back(rans::normalize(weights));
    }
    for (int skew = 0; skew < 24; ++skew) {
        std::array<double, rans::kAlphabetSize> weights{};
        std::generate(weights.begin(), weights.end(), [&] { return std::pow(uniform(random), skew); });
        tables.emplace_back(rans::normalize(weights));
    }
    return tables;
}

int16_t draw_symbol(Random &random, const rans::Table &table) {
    const uint32_t slot = random() % rans::kTotalSlots;
    int16_t symbol = 0;
    while (slot >= table.start(symbol) + table.frequency(symbol)) {
        ++symbol;
    }
    return symbol;
}

TEST(rans_round_trips_under_extreme_tables) {
    Random random(1);
    const std::vector<rans::Table> tables = extreme_tables(random);
    // The encoder takes a second set of states at 1,024 groups, and four at 2,048.
    for (const size_t n_groups : {0, 1, 2, 63, 1023, 1025, 2047, 2051, 9000}) {
        Bytes contexts(n_groups);
        Bytes extra(random() % 300);
        std::vector<int16_t> symbols(n_groups * rans::kGroupSize);
        std::generate(contexts.begin(), contexts.end(), [&] { return random() % tables.size(); });
        std::generate(symbols.begin(), symbols.end(), [&] { return random() % rans::kAlphabetSize; });
        std::generate(extra.begin(), extra.end(), std::ref(random));

        const rans::Model model{tables.data(), contexts.data(), n_groups};
        const auto encode = [&] { return rans::encode(model, symbols.data(), extra); };
        const auto decode = [&](View coded, int16_t *out) { CHECK(rans::decode(model, coded, out) == extra); };
        check_round_trip(symbols, encode, decode);
    }
}

TEST(rans_is_within_a_percent_of_the_entropy) {
    Random random(2);
    const rans::Table &table = entropy::tables_for(1)[14];
    const Bytes contexts(8000);
    std::vector<int16_t> symbols(contexts.size() * rans::kGroupSize);
    double ideal_bits = 0;
    for (int16_t &symbol : symbols) {
        symbol = draw_symbol(random, table);
        ideal_bits += rans::kPrecision - std::log2(table.frequency(symbol));
    }

    const Bytes coded = rans::encode({&table, contexts.data(), contexts.size()}, symbols.data(), /*extra=*/{});
    const auto coded_bits = static_cast<double>(8 * coded.size());
    CHECK(coded_bits > ideal_bits);
    CHECK(coded_bits < 1.01 * ideal_bits);
}

TEST(wide_rans_is_within_six_bytes_of_the_entropy) {
    Random random(1);
    for (const size_t count : {0, 1, 2, 3, 100, 5000}) {
        std::vector<rans::SlotRange> symbols(count);
        double ideal_bits = 0;
        for (rans::SlotRange &symbol : symbols) {
            const uint32_t max_total = 1U << (random() % 25);
            symbol.total = 1 + random() % max_total;
            symbol.start = random() % symbol.total;
            symbol.count = 1 + random() % (symbol.total - symbol.start);
            ideal_bits += std::log2(static_cast<double>(symbol.total) / symbol.count);
        }
        const Bytes coded = rans::encode_wide(symbols);
        CHECK(static_cast<double>(coded.size()) <= 1.005 * ideal_bits / 8 + 6);

        rans::WideDecoder stream(coded);
        for (const rans::SlotRange &symbol : symbols) {
            const uint32_t slot = stream.peek(symbol.total);
            CHECK(slot >= symbol.start && slot < symbol.start + symbol.count);
            stream.take(symbol);
        }
        stream.finish();
    }
}

} // namespace
} // namespace kvseq::test
