// Bytes of unknown meaning, as nibbles: one table for each half of each position in the period.
#include "codec/lossless/lossless.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

using rans::kGroup;

constexpr size_t kMostPeriod = 64;

// The bytes of 16 periods make a tile, which becomes one group for each table.
struct Tiling {
    size_t period, n_tiles;

    Tiling(size_t size, size_t length) : period(length), n_tiles(size / (length * kGroup)) {}
    size_t covered() const { return n_tiles * period * kGroup; }

    Bytes contexts() const {
        Bytes all(2 * n_tiles * period);
        for (size_t group = 0; group < all.size(); ++group) {
            all[group] = static_cast<uint8_t>(group % (2 * period));
        }
        return all;
    }

    // Calls visit(byte's offset, place in the period, low nibble's symbol); the high one is a group later.
    template <class Visit> void each(const Visit &visit) const {
        for (size_t tile = 0; tile < n_tiles; ++tile) {
            for (size_t place = 0; place < period; ++place) {
                for (size_t i = 0; i < kGroup; ++i) {
                    visit((tile * kGroup + i) * period + place, place, 2 * (tile * period + place) * kGroup + i);
                }
            }
        }
    }
};

} // namespace

Bytes encode_bytes(View data, size_t period) {
    const Tiling tiling(data.size, period <= kMostPeriod ? period : 1);
    std::vector<int16_t> symbols(2 * tiling.covered());
    std::vector<std::array<double, rans::kSymbols>> counts(2 * tiling.period);
    tiling.each([&](size_t byte, size_t place, size_t symbol) {
        const int low = data.data[byte] & 15, high = data.data[byte] >> 4;
        symbols[symbol] = static_cast<int16_t>(low);
        symbols[symbol + kGroup] = static_cast<int16_t>(high);
        ++counts[2 * place][low];
        ++counts[2 * place + 1][high];
    });
    Writer out;
    out.varint(tiling.period);
    std::vector<rans::Table> tables;
    for (const auto &count : counts) {
        const rans::Frequencies frequencies = rans::normalize(count);
        tables.emplace_back(frequencies);
        out.put(frequencies);
    }
    const Bytes contexts = tiling.contexts();
    const View rest(data.data + tiling.covered(), data.size - tiling.covered());
    out.raw(rans::encode({tables.data(), contexts.data(), contexts.size()}, symbols.data(), rest));
    if (out.bytes.size() > data.size) {
        out.bytes.assign(1, 0);
        out.raw(data);
    }
    return std::move(out.bytes);
}

void decode_bytes(View coded, uint8_t *data, size_t size) {
    Reader in(coded);
    const size_t period = in.varint(kMostPeriod);
    if (period == 0) {
        require_sound(in.left() == size, "raw bytes of the wrong length");
        std::copy_n(in.rest().data, size, data);
        return;
    }
    const Tiling tiling(size, period);
    std::vector<rans::Table> tables;
    while (tables.size() < 2 * period) {
        tables.emplace_back(in.get<rans::Frequencies>());
    }
    const Bytes contexts = tiling.contexts();
    std::vector<int16_t> symbols(2 * tiling.covered());
    const Bytes rest = rans::decode({tables.data(), contexts.data(), contexts.size()}, in.rest(), symbols.data());
    require_sound(rest.size() == size - tiling.covered(), "coded bytes of the wrong length");
    tiling.each([&](size_t byte, size_t, size_t symbol) {
        data[byte] = static_cast<uint8_t>(symbols[symbol] | symbols[symbol + kGroup] << 4);
    });
    std::copy(rest.begin(), rest.end(), data + tiling.covered());
}

} // namespace kvseq::codec
