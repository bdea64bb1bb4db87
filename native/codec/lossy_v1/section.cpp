#include "codec/lossy_v1/section.h"

#include <algorithm>
#include <cmath>

namespace kvseq::codec {
namespace {

constexpr size_t kWidest = size_t{1} << 18;
constexpr int kMostOrder = 7;
constexpr int kStepBias = 127 - 20; // code 0 is 2^-20

// Most are zero, and there are too few to pay for a rANS stream: each other one is a gap and a value.
Bytes write_sparse(const std::vector<int16_t> &values) {
    const size_t count = values.size() - std::count(values.begin(), values.end(), 0);
    const int order = std::clamp(bit_width(values.size() / (count + 1)) - 2, 0, kMostOrder);
    BitWriter out;
    out.golomb(count, 4);
    out.bits(order, 3);
    for (size_t i = 0, next = 0; i < values.size(); ++i) {
        if (values[i]) {
            out.golomb(i - next, order);
            out.golomb(std::abs(values[i]) - 1, 0);
            out.bits(values[i] < 0, 1);
            next = i + 1;
        }
    }
    return out.finish();
}

std::vector<int16_t> read_sparse(View coded, size_t size) {
    std::vector<int16_t> values(size);
    BitReader in(coded);
    const size_t count = in.golomb(4);
    const int order = static_cast<int>(in.bits(3));
    for (size_t n = 0, i = 0; n < count; ++n, ++i) {
        i += in.golomb(order);
        require_sound(i < size, "a tile mean is out of place");
        const int magnitude = static_cast<int>(in.golomb(0)) + 1;
        values[i] = static_cast<int16_t>(in.bits(1) ? -magnitude : magnitude);
    }
    in.finish();
    return values;
}

} // namespace

Bytes Section::write() const {
    Writer out;
    out.varint(width / rans::kGroup);
    out.block(head_steps);
    out.varint(exact_rows.size());
    for (const uint32_t row : exact_rows) {
        out.varint(row);
    }
    out.block(exact);
    out.block(blends);
    out.block(write_sparse(tile_means));
    out.raw(residuals);
    return std::move(out.bytes);
}

Section Section::read(View coded, size_t n_rows) {
    Reader in(coded);
    Section section;
    section.width = in.varint(kWidest / rans::kGroup) * rans::kGroup;
    section.head_steps = in.block().copy();
    section.exact_rows.resize(in.varint(n_rows));
    for (size_t i = 0; i < section.exact_rows.size(); ++i) {
        section.exact_rows[i] = in.varint(n_rows - 1);
        require_sound(i == 0 || section.exact_rows[i] > section.exact_rows[i - 1], "exact rows are out of order");
    }
    section.exact = in.block().copy();
    section.blends = in.block().copy();
    require_sound(section.blends.empty() || section.blends.size() == count_of(n_rows, 2), "blends for other rows");
    section.tile_means = read_sparse(in.block(), count_of(n_rows, kTileTokens) * section.width);
    section.residuals = in.rest();
    return section;
}

Bytes Section::shorten(View coded, size_t n_rows, size_t kept) {
    Section section = read(coded, n_rows);
    std::vector<uint32_t> &rows = section.exact_rows;
    const size_t row_bytes = rows.empty() ? 0 : section.exact.size() / rows.size();
    rows.erase(std::lower_bound(rows.begin(), rows.end(), kept), rows.end());
    section.exact.resize(rows.size() * row_bytes);
    section.blends.resize(std::min(section.blends.size(), count_of(kept, 2)));
    section.tile_means.resize(count_of(kept, kTileTokens) * section.width);

    std::vector<int16_t> values(n_rows * section.width);
    entropy::decode_residuals(section.residuals, {n_rows, section.width}, values.data());
    const Bytes residuals =
        entropy::encode_residuals(values.data(), {kept, section.width}, !section.head_steps.empty());
    section.residuals = residuals;
    return section.write();
}

float step_of(uint8_t code) {
    const uint32_t bits = static_cast<uint32_t>(code + 8 * kStepBias) << 20;
    return load<float>(&bits);
}

uint8_t code_of(float step) {
    return static_cast<uint8_t>(std::clamp(static_cast<int>(load<uint32_t>(&step) >> 20) - 8 * kStepBias, 0, 255));
}

} // namespace kvseq::codec
