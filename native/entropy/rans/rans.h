// Interleaved rANS (Duda, arXiv 1311.2540) over an alphabet of 16 symbols.
//
// Symbols come in groups of 16 that share one table. A table then fits in a few vector registers, and a decoder finds
// 16 symbols at once by binary search with byte shuffles. The usual method gathers from a table of slots, which is
// slow on AVX2 and does not exist on NEON.
//
// docs/format.md fixes the stream under "rANS". The encoder's only free choice is how many states it interleaves.
#pragma once

#include "base/bytes.h"

#include <array>

namespace kvseq::rans {

// The symbols in a group. Each is coded by a state of its own, called a lane.
constexpr size_t kGroupSize = 16;
// The size of the alphabet.
constexpr size_t kAlphabetSize = 16;
// A table shares out kTotalSlots slots. With 14 bits, four times a frequency still fits in a 16-bit vector lane.
constexpr int kPrecision = 14;
constexpr uint32_t kTotalSlots = 1U << kPrecision;

using Frequencies = std::array<uint16_t, kAlphabetSize>;

// Scales weights to frequencies of at least 1 that add up to kTotalSlots. The format's built-in tables go through this
// function, so its rounding must never change.
Frequencies normalize(const std::array<double, kAlphabetSize> &weights);

// One distribution, in the forms that the coders read. A symbol owns the slots [start, start + frequency).
struct alignas(32) Table {
    // Throws KVSEQ_ERR_FORMAT unless the frequencies are positive and add up to kTotalSlots.
    explicit Table(const Frequencies &frequencies);

    uint32_t start(size_t symbol) const { return ranges[symbol] & 0xffff; }
    uint32_t frequency(size_t symbol) const { return ranges[symbol] >> 16; }

    // Each symbol's start in the low 16 bits, and its frequency in the high 16.
    std::array<uint32_t, kAlphabetSize> ranges{};

    // For the vector search. A byte shuffle can index eight 16-bit entries, so the search works on the eight pairs of
    // symbols (2i, 2i + 1). Entry i of `starts_plus_N` is the start of symbol 2i + N, or kTotalSlots past the last
    // symbol.
    using StartsByPair = std::array<uint16_t, kAlphabetSize / 2>;
    StartsByPair starts_plus_0{};
    StartsByPair starts_plus_1{};
    StartsByPair starts_plus_2{};
    StartsByPair starts_plus_4{};
    StartsByPair starts_plus_8{};

    // For the scalar search: the symbol that owns the first slot of each bucket. Buckets keep this table at 1 KiB.
    static constexpr size_t kSlotsPerBucket = 16;
    std::array<uint8_t, kTotalSlots / kSlotsPerBucket> first_symbol_in_bucket{};
};

// Group g is symbols[16g, 16g + 16), coded under tables[contexts[g]].
struct Model {
    const Table *tables;
    const uint8_t *contexts;
    size_t n_groups;
};

// Codes the symbols, and carries the bytes of `extra` along. Two of those for each lane cost nothing, because they
// are stored in the coder's initial states.
Bytes encode(const Model &model, const int16_t *symbols, View extra);

// Fills `symbols` and returns the extra bytes. Any stream is safe to pass; most damage throws KVSEQ_ERR_FORMAT.
Bytes decode(const Model &model, View stream, int16_t *symbols);

} // namespace kvseq::rans
