// The portable rANS kernels. Whether a lane renormalizes is close to random, so neither direction branches on it.
#include "entropy/rans/kernels.h"

#include <algorithm>

namespace kvseq::rans {
namespace {

// Decodes one group, and returns how many bytes it used. kMaxGroupBytes must be readable at `words`.
inline size_t decode_group(const Table &table, uint32_t *__restrict states, const uint8_t *words,
                           int16_t *__restrict symbols) {
    // The lanes are independent until they refill, so with a loop of its own for each step the CPU overlaps them.
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kGroupSize; ++lane) {
        const uint32_t slot = states[lane] % kTotalSlots;
        size_t symbol = table.first_symbol_in_bucket[slot / Table::kSlotsPerBucket];
        uint32_t offset = slot - table.start(symbol);
        uint32_t frequency = table.frequency(symbol);
        while (__builtin_expect(offset >= frequency, 0)) { // Few buckets hold more than one symbol.
            offset -= frequency;
            ++symbol;
            frequency = table.frequency(symbol);
        }
        states[lane] = frequency * (states[lane] >> kPrecision) + offset;
        symbols[lane] = static_cast<int16_t>(symbol);
    }

    size_t n_used = 0;
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kGroupSize; ++lane) {
        const uint32_t state = states[lane];
        const uint32_t refilled = (state << kWordBits) | load<uint16_t>(words + kWordBytes * n_used);
        const uint32_t n_needed = state < kMinState ? 1 : 0;
        // A mask of all ones selects `refilled`, and one of zeros `state`. A conditional might compile to a branch.
        const uint32_t mask = 0 - n_needed;
        states[lane] = state ^ ((state ^ refilled) & mask);
        n_used += n_needed;
    }
    return kWordBytes * n_used;
}

} // namespace

uint16_t *encode_scalar(const Model &model, const int16_t *symbols, States &states, uint16_t *words) {
    for (size_t group = model.n_groups; group-- > 0;) {
        const Table &table = model.tables[model.contexts[group]];
        uint32_t *set = states.set_for(group);
        for (size_t lane = kGroupSize; lane-- > 0;) {
            const auto symbol = static_cast<size_t>(symbols[group * kGroupSize + lane]);
            const uint32_t frequency = table.frequency(symbol);

            // Coding multiplies the state by kTotalSlots / frequency. If that would pass 2^32, its low word goes out
            // first. The word is stored either way, and kept only if the pointer moves.
            const uint32_t n_emitted = (set[lane] >> (32 - kPrecision)) >= frequency ? 1 : 0;
            words[-1] = static_cast<uint16_t>(set[lane]);
            words -= n_emitted;
            const uint32_t state = set[lane] >> (kWordBits * n_emitted);

            set[lane] = ((state / frequency) << kPrecision) + state % frequency + table.start(symbol);
        }
    }
    return words;
}

void decode_scalar(const Model &model, size_t first_group, States &states, View &words, int16_t *symbols) {
    std::array<uint8_t, kMaxGroupBytes> padded{};
    for (size_t group = first_group; group < model.n_groups; ++group) {
        // decode_group() reads without checking, so near the stream's end it gets a padded copy.
        const uint8_t *source = words.data;
        if (words.size < padded.size()) {
            std::copy_n(words.data, words.size, padded.begin());
            source = padded.data();
        }
        const Table &table = model.tables[model.contexts[group]];
        const size_t n_used = decode_group(table, states.set_for(group), source, symbols + group * kGroupSize);
        require_valid(n_used <= words.size, "a rANS stream is too short");
        words = {words.data + n_used, words.size - n_used};
    }
}

} // namespace kvseq::rans
