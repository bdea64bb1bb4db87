// A byte is two rANS symbols: its low four bits and its high four. Each phase of the period has a table for either.
#include "codec/lossless/byte_codec.h"

#include "entropy/rans/rans.h"

#include <algorithm>

namespace kvseq::codec {

// ---- The format and the decoder. docs/format.md fixes them, under "Opaque bytes". ----

namespace {

constexpr size_t kMaxPeriod = 64;
// In place of a period, this says that the bytes follow as they are.
constexpr size_t kStoredRaw = 0;

// The symbols of a rANS group share a table. So the bytes are cut into tiles of 16 periods, and the 16 bytes that a
// tile has at each phase make two groups: their low symbols, and then their high symbols.
class ByteTiles {
  public:
    ByteTiles(size_t size, size_t period) : period_(period), n_tiles_(size / (period * rans::kGroupSize)) {}

    size_t n_tables() const { return 2 * period_; }
    // The bytes past the last whole tile are stored raw, as the rANS stream's extra bytes.
    size_t n_tiled_bytes() const { return n_tiles_ * period_ * rans::kGroupSize; }
    size_t n_symbols() const { return 2 * n_tiled_bytes(); }

    // Gives the index of each group's table.
    Bytes contexts() const {
        Bytes all(n_tiles_ * n_tables());
        for (size_t group = 0; group < all.size(); ++group) {
            all[group] = static_cast<uint8_t>(group % n_tables());
        }
        return all;
    }

    // Calls visit(the byte's offset, its phase, the index of its low symbol). Its high symbol is one group later.
    template <class Visit> void for_each_byte(const Visit &visit) const {
        for (size_t tile = 0; tile < n_tiles_; ++tile) {
            for (size_t phase = 0; phase < period_; ++phase) {
                const size_t low_group = 2 * (tile * period_ + phase);
                for (size_t lane = 0; lane < rans::kGroupSize; ++lane) {
                    visit((tile * rans::kGroupSize + lane) * period_ + phase, phase,
                          low_group * rans::kGroupSize + lane);
                }
            }
        }
    }

  private:
    size_t period_;
    size_t n_tiles_;
};

} // namespace

void decode_bytes(View coded, uint8_t *data, size_t size) {
    Reader in(coded);
    const size_t period = in.varint(kMaxPeriod);
    if (period == kStoredRaw) {
        require_valid(in.left() == size, "raw bytes of the wrong length");
        std::copy_n(in.rest().data, size, data);
        return;
    }

    const ByteTiles tiles(size, period);
    std::vector<rans::Table> tables;
    while (tables.size() < tiles.n_tables()) {
        tables.emplace_back(in.get<rans::Frequencies>());
    }
    const Bytes contexts = tiles.contexts();
    std::vector<int16_t> symbols(tiles.n_symbols());
    const Bytes untiled = rans::decode({tables.data(), contexts.data(), contexts.size()}, in.rest(), symbols.data());
    require_valid(untiled.size() == size - tiles.n_tiled_bytes(), "coded bytes of the wrong length");

    tiles.for_each_byte([&](size_t offset, size_t /*phase*/, size_t low_index) {
        data[offset] = static_cast<uint8_t>(symbols[low_index] | (symbols[low_index + rans::kGroupSize] << 4));
    });
    std::copy(untiled.begin(), untiled.end(), data + tiles.n_tiled_bytes());
}

// ---- The encoder. It is free to choose the period and the tables, or to store the bytes raw. ----

namespace {

Bytes encode_with_tables(View data, size_t period) {
    const ByteTiles tiles(data.size, period);
    std::vector<int16_t> symbols(tiles.n_symbols());
    std::vector<std::array<double, rans::kAlphabetSize>> histograms(tiles.n_tables());
    tiles.for_each_byte([&](size_t offset, size_t phase, size_t low_index) {
        const int low = data.data[offset] & 0xf;
        const int high = data.data[offset] >> 4;
        symbols[low_index] = static_cast<int16_t>(low);
        symbols[low_index + rans::kGroupSize] = static_cast<int16_t>(high);
        ++histograms[2 * phase][low];
        ++histograms[2 * phase + 1][high];
    });

    Writer out;
    out.varint(period);
    std::vector<rans::Table> tables;
    for (const auto &histogram : histograms) {
        const rans::Frequencies frequencies = rans::normalize(histogram);
        tables.emplace_back(frequencies);
        out.put(frequencies);
    }
    const Bytes contexts = tiles.contexts();
    const View untiled(data.data + tiles.n_tiled_bytes(), data.size - tiles.n_tiled_bytes());
    out.raw(rans::encode({tables.data(), contexts.data(), contexts.size()}, symbols.data(), untiled));
    return std::move(out.bytes);
}

} // namespace

Bytes encode_bytes(View data, size_t period) {
    Writer out;
    out.bytes = encode_with_tables(data, period <= kMaxPeriod ? period : 1);
    if (out.bytes.size() > data.size) {
        out.bytes.clear();
        out.varint(kStoredRaw);
        out.raw(data);
    }
    return std::move(out.bytes);
}

} // namespace kvseq::codec
