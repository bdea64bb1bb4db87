// Interleaved rANS (Duda, arXiv 1311.2540) over an alphabet of 16 symbols.
//
// Symbols come in groups of 16 that share one table. A table then fits in a few vector registers,
// and a decoder finds 16 symbols at once by binary search with byte shuffles. The usual design
// gathers from a table of slots, which is slow on AVX2 and does not exist on NEON.
#pragma once

#include "base/bytes.h"

#include <array>

namespace kvseq::rans {

constexpr size_t kGroup = 16;
constexpr size_t kSymbols = 16;
constexpr int kPrecision = 14;
constexpr uint32_t kTotal = 1U << kPrecision;

using Frequencies = std::array<uint16_t, kSymbols>;

// Scales weights to frequencies of at least 1 that add up to kTotal.
Frequencies normalize(const std::array<double, kSymbols> &weights);

struct alignas(32) Table {
    // Throws KVSEQ_ERR_FORMAT unless the frequencies are positive and add up to kTotal.
    explicit Table(const Frequencies &frequencies);

    uint32_t start(size_t symbol) const { return range[symbol] & 0xffff; }
    uint32_t frequency(size_t symbol) const { return range[symbol] >> 16; }

    std::array<uint32_t, kSymbols> range{};
    // For the vector search: bound[j][i] is the first slot of symbol 2i + kBoundOffsets[j].
    static constexpr std::array<size_t, 5> kBoundOffsets{0, 1, 2, 4, 8};
    std::array<std::array<uint16_t, 8>, 5> bound{};
    // For the scalar search: the symbol of every 16th slot.
    std::array<uint8_t, kTotal / 16> coarse{};
};

// Group g is symbols[16g, 16g + 16), coded under tables[contexts[g]].
struct Model {
    const Table *tables;
    const uint8_t *contexts;
    size_t n_groups;
};

// Codes the symbols, and carries `extra` along: its first bytes ride free in the coder's initial states.
Bytes encode(const Model &model, const int16_t *symbols, View extra);

// Returns the extra bytes. Any stream is safe to pass; most damage throws KVSEQ_ERR_FORMAT.
Bytes decode(const Model &model, View stream, int16_t *symbols);

} // namespace kvseq::rans
