// The rANS kernels for NEON. They work as those of avx2.cpp do, but on eight lanes, half a group, at a time.
// A comparison gives a mask, which is all ones in each lane where it holds. That is also the number -1.
#include "entropy/rans/kernels.h"
#include "entropy/rans/shuffles.h"

#if KVSEQ_ARM
#include <arm_neon.h>

namespace kvseq::rans {
namespace {

inline uint16x8_t shuffle_words(uint16x8_t words, uint8x16_t shuffle) {
    return vreinterpretq_u16_u8(vqtbl1q_u8(vreinterpretq_u8_u16(words), shuffle));
}

// `pair` holds each lane's index in the form of a shuffle: see kSelectFirstWord.
inline uint16x8_t look_up(const Table::StartsByPair &starts, uint16x8_t pair) {
    return shuffle_words(vld1q_u16(starts.data()), vreinterpretq_u8_u16(pair));
}

// Turns a mask into one bit for each lane, for which NEON has no instruction.
inline unsigned mask_to_bits(uint16x8_t mask) {
    return vaddvq_u16(vandq_u16(mask, uint16x8_t{1, 2, 4, 8, 16, 32, 64, 128}));
}

// Eight states, each split into its low and high 16 bits.
struct SplitStates {
    uint16x8_t low;
    uint16x8_t high;
};

inline SplitStates split_states(uint32x4_t first_four, uint32x4_t last_four) {
    const uint16x8_t first_words = vreinterpretq_u16_u32(first_four);
    const uint16x8_t last_words = vreinterpretq_u16_u32(last_four);
    return {vuzp1q_u16(first_words, last_words), vuzp2q_u16(first_words, last_words)};
}

inline void store_states(uint32_t *states, uint16x8_t low, uint16x8_t high) {
    vst1q_u32(states, vreinterpretq_u32_u16(vzip1q_u16(low, high)));
    vst1q_u32(states + 4, vreinterpretq_u32_u16(vzip2q_u16(low, high)));
}

inline uint32x4_t widen_first_four(uint16x8_t words) { return vmovl_u16(vget_low_u16(words)); }
inline uint32x4_t widen_last_four(uint16x8_t words) { return vmovl_high_u16(words); }

struct SlotRanges {
    uint16x8_t start;
    uint16x8_t frequency;
};

// Gives the slots of each lane's symbol, which is the even or the odd one of its pair.
inline SlotRanges ranges_of(const Table &table, uint16x8_t pair, uint16x8_t is_odd) {
    const uint16x8_t odd_start = look_up(table.starts_plus_1, pair);
    const uint16x8_t start = vbslq_u16(is_odd, odd_start, look_up(table.starts_plus_0, pair));
    const uint16x8_t end = vbslq_u16(is_odd, look_up(table.starts_plus_2, pair), odd_start);
    return {start, vsubq_u16(end, start)};
}

// ---- Decoding ----

// One step of the binary search: moves `n_pairs` on in each lane whose slot is not below the start there. Each step
// sets a bit of the index that is still clear, so OR serves as addition.
inline uint16x8_t search_step(uint16x8_t pair, uint16x8_t slot, const Table::StartsByPair &starts, int n_pairs) {
    const uint16x8_t moves = vcgeq_u16(slot, look_up(starts, pair));
    return vorrq_u16(pair, vandq_u16(moves, vdupq_n_u16(n_pairs * kSelectNextWord)));
}

// Decodes eight symbols, and advances their states and `words`. Eight words must be readable.
inline void decode_eight(const Table &table, uint32_t *states, const uint8_t *&words, int16_t *symbols) {
    const uint32x4_t first_four = vld1q_u32(states);
    const uint32x4_t last_four = vld1q_u32(states + 4);
    const uint16x8_t slot = vandq_u16(split_states(first_four, last_four).low, vdupq_n_u16(kTotalSlots - 1));

    uint16x8_t pair = vdupq_n_u16(kSelectFirstWord);
    pair = search_step(pair, slot, table.starts_plus_8, 4);
    pair = search_step(pair, slot, table.starts_plus_4, 2);
    pair = search_step(pair, slot, table.starts_plus_2, 1);
    const uint16x8_t is_odd = vcgeq_u16(slot, look_up(table.starts_plus_1, pair));
    const auto [start, frequency] = ranges_of(table, pair, is_odd);
    // The low byte of `pair` is 2i, which is the pair's even symbol.
    const uint16x8_t even_symbol = vandq_u16(pair, vdupq_n_u16(0xff));
    vst1q_s16(symbols, vreinterpretq_s16_u16(vsubq_u16(even_symbol, is_odd)));

    // The next state is offset + frequency * (state >> kPrecision).
    const uint16x8_t offset = vsubq_u16(slot, start);
    const SplitStates next = split_states(
        vmlaq_u32(widen_first_four(offset), widen_first_four(frequency), vshrq_n_u32(first_four, kPrecision)),
        vmlaq_u32(widen_last_four(offset), widen_last_four(frequency), vshrq_n_u32(last_four, kPrecision)));

    // A lane whose high word is zero refills.
    const uint16x8_t refill = vceqzq_u16(next.high);
    const unsigned refill_bits = mask_to_bits(refill);
    const uint16x8_t new_words =
        shuffle_words(vreinterpretq_u16_u8(vld1q_u8(words)), vld1q_u8(kExpand[refill_bits].data()));
    words += kWordBytes * __builtin_popcount(refill_bits);
    store_states(states, vbslq_u16(refill, new_words, next.low), vbslq_u16(refill, next.low, next.high));
}

// ---- Encoding ----

// Codes a symbol into each of four states, which have room for it.
inline uint32x4_t push_symbols(uint32x4_t state, uint32x4_t start, uint32x4_t frequency) {
    // NEON has no integer division. The quotient is below 2^18, so single precision comes within one of it, and the
    // remainder shows which way to correct.
    const uint32x4_t estimate = vcvtq_u32_f32(vdivq_f32(vcvtq_f32_u32(state), vcvtq_f32_u32(frequency)));
    const int32x4_t remainder = vreinterpretq_s32_u32(vmlsq_u32(state, estimate, frequency));
    const uint32x4_t too_high = vcltzq_s32(remainder);
    const uint32x4_t too_low = vcgeq_s32(remainder, vreinterpretq_s32_u32(frequency));
    const uint32x4_t quotient = vsubq_u32(vaddq_u32(estimate, too_high), too_low);
    // quotient * kTotalSlots + state % frequency + start equals state + start + quotient * (kTotalSlots - frequency).
    return vmlaq_u32(vaddq_u32(state, start), quotient, vsubq_u32(vdupq_n_u32(kTotalSlots), frequency));
}

// Encodes eight symbols into eight states, and moves `words` down past what they emit.
inline void encode_eight(const Table &table, uint32_t *states, uint16_t *&words, const int16_t *symbols) {
    const uint16x8_t symbol = vreinterpretq_u16_s16(vld1q_s16(symbols));
    const uint16x8_t pair = vmlaq_n_u16(vdupq_n_u16(kSelectFirstWord), vshrq_n_u16(symbol, 1), kSelectNextWord);
    const uint16x8_t is_odd = vtstq_u16(symbol, vdupq_n_u16(1));
    const auto [start, frequency] = ranges_of(table, pair, is_odd);

    // A lane that coding would take past 2^32 first emits its low word.
    const SplitStates state = split_states(vld1q_u32(states), vld1q_u32(states + 4));
    const uint16x8_t emits = vcgeq_u16(vshrq_n_u16(state.high, kWordBits - kPrecision), frequency);
    const unsigned emit_bits = mask_to_bits(emits);
    vst1q_u16(words - kShuffleLanes, shuffle_words(state.low, vld1q_u8(kCompress[emit_bits].data())));
    words -= __builtin_popcount(emit_bits);
    store_states(states, vbslq_u16(emits, state.high, state.low), vbicq_u16(state.high, emits));

    vst1q_u32(states, push_symbols(vld1q_u32(states), widen_first_four(start), widen_first_four(frequency)));
    vst1q_u32(states + 4, push_symbols(vld1q_u32(states + 4), widen_last_four(start), widen_last_four(frequency)));
}

} // namespace

uint16_t *encode_neon(const Model &model, const int16_t *symbols, States &states, uint16_t *words) {
    for (size_t group = model.n_groups; group-- > 0;) {
        const Table &table = model.tables[model.contexts[group]];
        uint32_t *set = states.set_for(group);
        encode_eight(table, set + 8, words, symbols + group * kGroupSize + 8);
        encode_eight(table, set, words, symbols + group * kGroupSize);
    }
    return words;
}

size_t decode_neon(const Model &model, States &states, View &words, int16_t *symbols) {
    const uint8_t *next = words.data;
    const uint8_t *const end = next + words.size;
    size_t group = 0;
    for (; group < model.n_groups && static_cast<size_t>(end - next) >= kMaxGroupBytes; ++group) {
        const Table &table = model.tables[model.contexts[group]];
        uint32_t *set = states.set_for(group);
        decode_eight(table, set, next, symbols + group * kGroupSize);
        decode_eight(table, set + 8, next, symbols + group * kGroupSize + 8);
    }
    words = {next, static_cast<size_t>(end - next)};
    return group;
}

} // namespace kvseq::rans
#endif
