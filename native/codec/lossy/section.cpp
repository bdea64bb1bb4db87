#include "codec/lossy/section.h"

#include <algorithm>
#include <array>
#include <cstdlib>

namespace kvseq::codec::lossy {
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

// The rows' codes are written as their differences from the median, in signed exponential Golomb codes.
constexpr int kMedianOrder = 2;
constexpr int kRowOrderBits = 2; // the differences' own order is stored

Bytes write_row_steps(const std::vector<int8_t> &codes) {
    std::vector<int8_t> sorted = codes;
    const auto median = sorted.begin() + static_cast<ptrdiff_t>(sorted.size() / 2);
    std::nth_element(sorted.begin(), median, sorted.end());
    std::array<int, 1 << kRowOrderBits> bits_by_order{};
    for (size_t order = 0; order < bits_by_order.size(); ++order) {
        for (const int8_t code : codes) {
            bits_by_order[order] += BitWriter::golomb_length(zigzag(code - *median), static_cast<int>(order));
        }
    }
    const auto order =
        static_cast<int>(std::min_element(bits_by_order.begin(), bits_by_order.end()) - bits_by_order.begin());

    BitWriter out;
    out.golomb(zigzag(*median), kMedianOrder);
    out.bits(order, kRowOrderBits);
    for (const int8_t code : codes) {
        out.golomb(zigzag(code - *median), order);
    }
    return out.finish();
}

std::vector<int8_t> read_row_steps(View coded, size_t n_rows) {
    BitReader in(coded);
    const int64_t median = unzigzag(in.golomb(kMedianOrder));
    const auto order = static_cast<int>(in.bits(kRowOrderBits));
    std::vector<int8_t> codes(n_rows);
    for (int8_t &code : codes) {
        const int64_t value = median + unzigzag(in.golomb(order));
        require_valid(std::abs(value) <= kMaxRowStepCode, "a row's step is out of range");
        code = static_cast<int8_t>(value);
    }
    in.finish();
    return codes;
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

Section Section::read(View coded, Method method, size_t n_rows) {
    Reader in(coded);
    Section section;
    section.width = in.varint(kMaxWidth / rans::kGroupSize) * rans::kGroupSize;
    if (method == Method::calibrated) {
        section.row_steps = read_row_steps(in.block(), n_rows);
    } else {
        section.head_steps = in.block().copy();
    }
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
    out.block(row_steps.empty() ? head_steps : write_row_steps(row_steps));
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

Bytes Section::shorten(View coded, Method method, size_t n_rows, size_t n_kept) {
    Section section = read(coded, method, n_rows);
    section.row_steps.resize(std::min(section.row_steps.size(), n_kept));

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

float row_step_scale(int code) {
    constexpr std::array<float, kRowStepsPerOctave> kWithinOctave{1, 1.1892F, 1.4142F, 1.6818F};
    const int above_least = code + kMaxRowStepCode;
    const auto octaves = static_cast<float>(1 << (above_least / kRowStepsPerOctave));
    return kWithinOctave[above_least % kRowStepsPerOctave] * octaves / (1 << (kMaxRowStepCode / kRowStepsPerOctave));
}

float decode_step(uint8_t code) {
    const uint32_t bits = static_cast<uint32_t>(code + kSmallestStepBits) << kDroppedMantissaBits;
    return load<float>(&bits);
}

uint8_t encode_step(float step) {
    const int top_bits = static_cast<int>(load<uint32_t>(&step) >> kDroppedMantissaBits);
    return static_cast<uint8_t>(std::clamp(top_bits - kSmallestStepBits, 0, UINT8_MAX));
}

} // namespace kvseq::codec::lossy
