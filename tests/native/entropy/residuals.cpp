#include "base/digest.h"
#include "codec/lossless/lossless.h"
#include "entropy/tables.h"
#include "fixtures/native/check.h"

#include <cmath>
#include <numeric>

namespace kvseq::test {
namespace {

using namespace codec;
using namespace entropy;

std::vector<int16_t> random_residuals(Random &random, Extent extent) {
    std::vector<int16_t> values(extent.rows * extent.columns);
    const float top = std::exp2(uniform(random) * 14 - 3);
    for (size_t row = 0; row < extent.rows; ++row) {
        const float loudness = random() % 8 ? std::exp2(noise(random)) : 0;
        for (size_t c = 0; c < extent.columns; ++c) {
            const float value =
                random() % 500 ? noise(random) * loudness * top / (1 + static_cast<float>(c)) : noise(random) * 2e4F;
            values[row * extent.columns + c] =
                static_cast<int16_t>(std::clamp<long>(std::lround(value), -kLargestResidual, kLargestResidual));
        }
    }
    return values;
}

// Every instruction set must write the same bytes, and read them.
template <class T, class Encode, class Decode>
Bytes round_trip(const std::vector<T> &input, const Encode &encode, const Decode &decode) {
    Bytes coded;
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        const Bytes again = encode();
        CHECK(coded.empty() || again == coded);
        coded = again;
        std::vector<T> output(input.size(), 77);
        decode(coded, output.data());
        CHECK(output == input);
    }
    return coded;
}

TEST(rans_round_trips_under_extreme_tables) {
    Random random(1);
    std::vector<rans::Table> tables;
    for (size_t i = 0; i < 40; ++i) {
        std::array<double, rans::kSymbols> weights{};
        for (size_t s = 0; s < weights.size(); ++s) {
            weights[s] = i < 16 ? s == i : std::pow(uniform(random), i - 16);
        }
        tables.emplace_back(rans::normalize(weights));
    }
    for (const size_t n_groups : {0, 1, 2, 63, 1023, 1025, 2047, 2051, 9000}) {
        Bytes contexts(n_groups), extra(random() % 300);
        std::vector<int16_t> symbols(n_groups * rans::kGroup);
        std::generate(contexts.begin(), contexts.end(), [&] { return random() % tables.size(); });
        std::generate(symbols.begin(), symbols.end(), [&] { return random() % rans::kSymbols; });
        std::generate(extra.begin(), extra.end(), std::ref(random));
        const rans::Model model{tables.data(), contexts.data(), n_groups};
        round_trip(
            symbols, [&] { return rans::encode(model, symbols.data(), extra); },
            [&](View coded, int16_t *out) { CHECK(rans::decode(model, coded, out) == extra); });
    }
}

TEST(rans_is_within_a_percent_of_the_entropy) {
    Random random(2);
    const rans::Table &table = tables_for(1)[14];
    const Bytes contexts(8000);
    std::vector<int16_t> symbols(contexts.size() * rans::kGroup);
    double bits = 0;
    for (int16_t &symbol : symbols) {
        for (const uint32_t slot = random() % rans::kTotal; slot >= table.start(symbol) + table.frequency(symbol);) {
            ++symbol;
        }
        bits += rans::kPrecision - std::log2(table.frequency(symbol));
    }
    const auto size =
        static_cast<double>(8 * rans::encode({&table, contexts.data(), contexts.size()}, symbols.data(), {}).size());
    CHECK(size > bits && size < 1.01 * bits);
}

TEST(residuals_round_trip) {
    Random random(3);
    for (int i = 0; i < 150; ++i) {
        const Extent extent{1 + random() % (i % 5 ? 20 : 256), 16 * (1 + random() % 24)};
        const std::vector<int16_t> values =
            i ? random_residuals(random, extent) : std::vector<int16_t>(extent.rows * extent.columns);
        round_trip(
            values, [&] { return encode_residuals(values.data(), extent, i % 2); },
            [&](View coded, int16_t *out) { decode_residuals(coded, extent, out); });
    }
}

TEST(every_truncation_of_residuals_is_refused) {
    Random random(4);
    const Extent extent{40, 64};
    std::vector<int16_t> values = random_residuals(random, extent);
    const Bytes coded = encode_residuals(values.data(), extent, true);
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        for (size_t size = 0; size < coded.size(); ++size) {
            const Bytes cut =
                View(coded.data(), size).copy(); // of the exact size, so that a sanitizer sees any over-read
            CHECK(status_of([&] { decode_residuals(cut, extent, values.data()); }) == KVSEQ_ERR_FORMAT);
        }
    }
}

TEST(every_f16_pattern_is_kept_exactly) {
    Random random(5);
    std::vector<uint16_t> patterns(1 << 16);
    std::iota(patterns.begin(), patterns.end(), 0);
    // In order, so that each piece has a fine grid of its own; then shuffled, under the coarsest.
    for (const size_t width : {1, 8, 50, 256}) {
        for (size_t at = 0; at < patterns.size(); at += 32 * width) {
            const size_t rows = std::min<size_t>(32, (patterns.size() - at) / width);
            const std::vector<uint16_t> part(&patterns[at], &patterns[at] + rows * width);
            round_trip(
                part, [&] { return encode_f16(part.data(), rows, width); },
                [&](View coded, uint16_t *out) { decode_f16(coded, rows, width, out); });
        }
        if (width == 8) {
            std::shuffle(patterns.begin(), patterns.end(), random);
        }
    }
}

TEST(bytes_round_trip_and_barely_grow) {
    Random random(6);
    for (const size_t size : {0, 1, 15, 600, 70001}) {
        for (const size_t period : {1, 4, 34, 500}) {
            for (const unsigned range : {4, 256}) {
                Bytes data(size);
                std::generate(data.begin(), data.end(), [&] { return random() % range; });
                const Bytes coded = round_trip(
                    data, [&] { return encode_bytes(data, period); },
                    [&](View in, uint8_t *out) { decode_bytes(in, out, size); });
                CHECK(coded.size() <= (range == 4 && size > 60000 ? size / 3 : size + 1));
            }
        }
    }
}

TEST(the_tables_are_those_of_the_format) {
    Writer all;
    for (size_t tail = 0; tail < kTails; ++tail) {
        for (int scale_class = 0; scale_class < kClasses; ++scale_class) {
            all.put(tables_for(tail)[scale_class].range);
        }
    }
    CHECK(digest(all.bytes).hex() == "07ab9c019e8f39d388a4ed56d4886694");
}

} // namespace
} // namespace kvseq::test
