// The lossless coders of f16 matrices and of opaque bytes.
#include "../entropy/round_trip.h"
#include "codec/lossless/byte_codec.h"
#include "codec/lossless/f16_codec.h"

#include <algorithm>
#include <numeric>

namespace kvseq::test {
namespace {

// Codes the values as a series of matrices of up to 32 rows.
void check_f16_round_trips(const std::vector<uint16_t> &values, size_t width) {
    constexpr size_t kMaxRows = 32;
    for (size_t start = 0; start < values.size(); start += kMaxRows * width) {
        const size_t rows = std::min(kMaxRows, (values.size() - start) / width);
        const std::vector<uint16_t> matrix(&values[start], &values[start] + rows * width);
        const auto encode = [&] { return codec::encode_f16(matrix.data(), rows, width); };
        const auto decode = [&](View coded, uint16_t *out) { codec::decode_f16(coded, rows, width, out); };
        check_round_trip(matrix, encode, decode);
    }
}

TEST(every_f16_pattern_is_kept_exactly) {
    // In order, each matrix has a narrow range of values, and so a fine grid of its own.
    std::vector<uint16_t> patterns(1 << 16);
    std::iota(patterns.begin(), patterns.end(), 0);
    check_f16_round_trips(patterns, 1);
    check_f16_round_trips(patterns, 8);

    // Shuffled, each has the whole range, and so the coarsest grid.
    Random random(5);
    std::shuffle(patterns.begin(), patterns.end(), random);
    check_f16_round_trips(patterns, 50);
    check_f16_round_trips(patterns, 256);
}

TEST(bytes_round_trip_and_barely_grow) {
    constexpr size_t kLargeSize = 70001;
    Random random(6);
    for (const size_t size : std::vector<size_t>{0, 1, 15, 600, kLargeSize}) {
        for (const size_t period : {1, 4, 34, 500}) {
            for (const int bits_per_byte : {2, 8}) {
                Bytes data(size);
                std::generate(data.begin(), data.end(), [&] { return random() % (1U << bits_per_byte); });
                const auto encode = [&] { return codec::encode_bytes(data, period); };
                const auto decode = [&](View coded, uint8_t *out) { codec::decode_bytes(coded, out, size); };
                const size_t coded_size = check_round_trip(data, encode, decode).size();
                CHECK(coded_size <= size + 1);
                if (bits_per_byte == 2 && size == kLargeSize) {
                    CHECK(coded_size <= size / 3);
                }
            }
        }
    }
}

} // namespace
} // namespace kvseq::test
