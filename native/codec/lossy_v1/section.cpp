#include "codec/lossy_v1/section.h"

#include <algorithm>
#include <cstdlib>

namespace kvseq::codec::lossy_v1 {
namespace {

// This bounds what a damaged section can make a decoder allocate.
constexpr size_t kMaxWidth = size_t{1} << 18;

// Tile means are mostly zero, and too few to pay for a rANS stream. So each one that is not zero is written as the gap
// since the last, its magnitude and its sign, in exponential Golomb codes.
constexpr int kCountOrder = 4;
constexpr int kMagnitudeOrder = 0;
constexpr int kGapOrderBits = 3; // the gaps' own order is stored
constexpr int kMaxGapOrder = (1 << kGapOrderBits) - 1;

// A step's code is the exponent and the top three mantissa bits of its float, less those of 2^-20.
constexpr int kDroppedMantissaBits = 20;
constexpr int kSmallestStepBits = (127 - 20) << 3;

Bytes write_tile_means(const std::vector<int16_t> &means) {
    const size_t n_nonzero = means.size() - std::count(means.begin(), means.end(), 0);
    const size_t mean_gap = means.size() / (n_nonzero + 1);
    const int gap_order = std::clamp(bit_width(mean_gap) - 2, 0, kMaxGapOrder);

    BitWriter out;
    out.golomb(n_nonzero, kCountOrder);
    out.bits(gap_order, kGapOrderBits);
    size_t gap = 0;
    for (const int16_t mean : means) {
        if (mean == 0) {
            ++gap;
            continue;
        }
        out.golomb(gap, gap_order);
        out.golomb(std::abs(mean) - 1, kMagnitudeOrder);
        out.bits(mean < 0 ? 1 : 0, 1);
        gap = 0;
    }
    return out.finish();
}

std::vector<int16_t> read_tile_means(View coded, size_t size) {
    BitReader in(coded);
    const size_t n_nonzero = in.golomb(kCountOrder);
    const int gap_order = static_cast<int>(in.bits(kGapOrderBits));

    std::vector<int16_t> means(size);
    size_t index = 0;
    for (size_t i = 0; i < n_nonzero; ++i) {
        index += in.golomb(gap_order);
        require_valid(index < size, "a tile mean lies outside its chunk");
        const int magnitude = static_cast<int>(in.golomb(kMagnitudeOrder)) + 1;
        const bool is_negative = in.bits(1) == 1;
        means[index] = static_cast<int16_t>(is_negative ? -magnitude : magnitude);
        ++index;
    }
    in.finish();
    return means;
}

std::vector<uint32_t> read_exact_rows(Reader &in, size_t n_rows) {
    std::vector<uint32_t> rows(in.varint(n_rows));
    for (size_t i = 0; i < rows.size(); ++i) {
        rows[i] = in.varint(n_rows - 1);
        require_valid(i == 0 || rows[i] > rows[i - 1], "exact rows are out of order");
    }
    return rows;
}

} // namespace

Section Section::read(View coded, size_t n_rows) {
    Reader in(coded);
    Section section;
    section.width = in.varint(kMaxWidth / rans::kGroupSize) * rans::kGroupSize;
    section.head_steps = in.block().copy();
    section.exact_rows = read_exact_rows(in, n_rows);
    section.exact_bytes = in.block().copy();
    section.blends = in.block().copy();
    require_valid(section.blends.empty() || section.blends.size() == ceil_div(n_rows, 2),
                  "a chunk does not have one blend for each row");
    section.tile_means = read_tile_means(in.block(), ceil_div(n_rows, kTileTokens) * section.width);
    section.residuals = in.rest();
    return section;
}

Bytes Section::write() const {
    Writer out;
    out.varint(width / rans::kGroupSize);
    out.block(head_steps);
    out.varint(exact_rows.size());
    for (const uint32_t row : exact_rows) {
        out.varint(row);
    }
    out.block(exact_bytes);
    out.block(blends);
    out.block(write_tile_means(tile_means));
    out.raw(residuals);
    return std::move(out.bytes);
}

Bytes Section::shorten(View coded, size_t n_rows, size_t n_kept) {
    Section section = read(coded, n_rows);

    std::vector<uint32_t> &exact_rows = section.exact_rows;
    const size_t row_bytes = exact_rows.empty() ? 0 : section.exact_bytes.size() / exact_rows.size();
    exact_rows.erase(std::lower_bound(exact_rows.begin(), exact_rows.end(), n_kept), exact_rows.end());
    section.exact_bytes.resize(exact_rows.size() * row_bytes);

    if (!section.blends.empty()) {
        section.blends.resize(ceil_div(n_kept, 2));
    }
    section.tile_means.resize(ceil_div(n_kept, kTileTokens) * section.width);

    std::vector<int16_t> integers(n_rows * section.width);
    entropy::decode_residuals(section.residuals, {n_rows, section.width}, integers.data());
    const bool sort_columns = !section.head_steps.empty(); // a profile's axes are in order of scale already
    const Bytes residuals = entropy::encode_residuals(integers.data(), {n_kept, section.width}, sort_columns);
    section.residuals = residuals;
    return section.write();
}

float decode_step(uint8_t code) {
    const uint32_t bits = static_cast<uint32_t>(code + kSmallestStepBits) << kDroppedMantissaBits;
    return load<float>(&bits);
}

uint8_t encode_step(float step) {
    const int top_bits = static_cast<int>(load<uint32_t>(&step) >> kDroppedMantissaBits);
    return static_cast<uint8_t>(std::clamp(top_bits - kSmallestStepBits, 0, UINT8_MAX));
}

} // namespace kvseq::codec::lossy_v1
