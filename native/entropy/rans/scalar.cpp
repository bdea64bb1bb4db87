#include "entropy/rans/kernels.h"

namespace kvseq::rans {
namespace {

// Decodes one group from at least 32 readable bytes, and returns how many it used. The lanes are
// independent and refill without a branch, so the CPU overlaps them.
inline size_t decode_group(const Table &table, uint32_t *__restrict x, const uint8_t *words,
                           int16_t *__restrict symbols) {
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kGroup; ++lane) {
        const uint32_t slot = x[lane] % kTotal;
        size_t symbol = table.coarse[slot / 16];
        uint32_t offset = slot - table.start(symbol), frequency = table.frequency(symbol);
        while (__builtin_expect(offset >= frequency, 0)) {
            offset -= frequency;
            frequency = table.frequency(++symbol);
        }
        x[lane] = frequency * (x[lane] >> kPrecision) + offset;
        symbols[lane] = static_cast<int16_t>(symbol);
    }
    size_t used = 0;
#pragma GCC unroll 16
    for (size_t lane = 0; lane < kGroup; ++lane) {
        const uint32_t state = x[lane], refilled = state << 16 | load<uint16_t>(words + 2 * used);
        const uint32_t refill = state < kLowestState;
        x[lane] = state ^ ((state ^ refilled) & (0 - refill));
        used += refill;
    }
    return 2 * used;
}

} // namespace

uint16_t *encode_scalar(const Model &model, const int16_t *symbols, States &states, uint16_t *words) {
    for (size_t group = model.n_groups; group-- > 0;) {
        const Table &table = model.tables[model.contexts[group]];
        uint32_t *set = &states.x[group % states.n_sets * kGroup];
        for (size_t lane = kGroup; lane-- > 0;) {
            const auto symbol = static_cast<size_t>(symbols[group * kGroup + lane]);
            const uint32_t frequency = table.frequency(symbol);
            const uint32_t spill = set[lane] >> (32 - kPrecision) >= frequency;
            words[-1] = static_cast<uint16_t>(set[lane]);
            words -= spill;
            const uint32_t x = set[lane] >> 16 * spill;
            set[lane] = (x / frequency << kPrecision) + x % frequency + table.start(symbol);
        }
    }
    return words;
}

void decode_scalar(const Model &model, size_t first, States &states, View &words, int16_t *symbols) {
    std::array<uint8_t, 2 * kGroup> padded{};
    for (size_t group = first; group < model.n_groups; ++group) {
        const uint8_t *source = words.data;
        if (words.size < padded.size()) {
            std::copy_n(words.data, words.size, padded.begin());
            source = padded.data();
        }
        uint32_t *set = &states.x[(group & (states.n_sets - 1)) * kGroup];
        const size_t used = decode_group(model.tables[model.contexts[group]], set, source, symbols + group * kGroup);
        require_sound(used <= words.size, "a rANS stream is too short");
        words = {words.data + used, words.size - used};
    }
}

} // namespace kvseq::rans
