// Half a group, 8 lanes, at a time. The search is that of avx2.cpp.
#include "entropy/rans/kernels.h"
#include "entropy/rans/shuffles.h"

#if KVSEQ_ARM
#include <arm_neon.h>

namespace kvseq::rans {
namespace {

inline uint16x8_t shuffled(uint16x8_t words, uint8x16_t order) {
    return vreinterpretq_u16_u8(vqtbl1q_u8(vreinterpretq_u8_u16(words), order));
}

inline uint16x8_t look_up(const std::array<uint16_t, 8> &entries, uint16x8_t index) {
    return shuffled(vld1q_u16(entries.data()), vreinterpretq_u8_u16(index));
}

// One bit for each lane.
inline unsigned bits_of(uint16x8_t mask) {
    return vaddvq_u16(vandq_u16(mask, uint16x8_t{1, 2, 4, 8, 16, 32, 64, 128}));
}

// 8 states, as their high and low halves.
struct Lanes {
    uint16x8_t low, high;
};

inline Lanes split(uint32x4_t first, uint32x4_t second) {
    const uint16x8_t a = vreinterpretq_u16_u32(first), b = vreinterpretq_u16_u32(second);
    return {vuzp1q_u16(a, b), vuzp2q_u16(a, b)};
}

inline void store(uint32_t *states, Lanes lanes) {
    vst1q_u32(states, vreinterpretq_u32_u16(vzip1q_u16(lanes.low, lanes.high)));
    vst1q_u32(states + 4, vreinterpretq_u32_u16(vzip2q_u16(lanes.low, lanes.high)));
}

struct Range {
    uint16x8_t start, frequency;
};

// `pair` holds i as a byte shuffle, 0x0100 + 0x0202 i, for the symbols (2i, 2i + 1).
inline Range range_of(const Table &table, uint16x8_t pair, uint16x8_t is_odd) {
    const uint16x8_t middle = look_up(table.bound[1], pair),
                     start = vbslq_u16(is_odd, middle, look_up(table.bound[0], pair));
    return {start, vsubq_u16(vbslq_u16(is_odd, look_up(table.bound[2], pair), middle), start)};
}

inline void decode_half(const Table &table, uint32_t *states, const uint8_t *&words, int16_t *symbols) {
    const uint32x4_t first = vld1q_u32(states), second = vld1q_u32(states + 4);
    const uint16x8_t slot = vandq_u16(split(first, second).low, vdupq_n_u16(kTotal - 1));
    uint16x8_t pair = vdupq_n_u16(0x0100);
#pragma GCC unroll 3
    for (size_t level = 4; level >= 2; --level) {
        const uint16x8_t is_past = vcgeq_u16(slot, look_up(table.bound[level], pair));
        pair = vorrq_u16(pair, vandq_u16(is_past, vdupq_n_u16(0x0202 << (level - 2))));
    }
    const uint16x8_t is_odd = vcgeq_u16(slot, look_up(table.bound[1], pair));
    const auto [start, frequency] = range_of(table, pair, is_odd);
    vst1q_s16(symbols, vreinterpretq_s16_u16(vsubq_u16(vandq_u16(pair, vdupq_n_u16(0xff)), is_odd)));

    const uint16x8_t offset = vsubq_u16(slot, start);
    const Lanes next = split(
        vmlaq_u32(vmovl_u16(vget_low_u16(offset)), vmovl_u16(vget_low_u16(frequency)), vshrq_n_u32(first, kPrecision)),
        vmlaq_u32(vmovl_high_u16(offset), vmovl_high_u16(frequency), vshrq_n_u32(second, kPrecision)));
    const uint16x8_t refill = vceqzq_u16(next.high);
    const unsigned mask = bits_of(refill);
    const uint16x8_t fetched = shuffled(vreinterpretq_u16_u8(vld1q_u8(words)), vld1q_u8(kDeal[mask].data()));
    words += size_t{2} * __builtin_popcount(mask);
    store(states, {vbslq_u16(refill, fetched, next.low), vbslq_u16(refill, next.low, next.high)});
}

// A quotient is below 2^18, so one in single precision is off by at most 1.
inline uint32x4_t advanced(uint32x4_t x, uint32x4_t start, uint32x4_t frequency) {
    uint32x4_t quotient = vcvtq_u32_f32(vdivq_f32(vcvtq_f32_u32(x), vcvtq_f32_u32(frequency)));
    const int32x4_t rest = vreinterpretq_s32_u32(vmlsq_u32(x, quotient, frequency));
    quotient = vsubq_u32(vaddq_u32(quotient, vcltzq_s32(rest)), vcgeq_s32(rest, vreinterpretq_s32_u32(frequency)));
    return vmlaq_u32(vaddq_u32(x, start), quotient, vsubq_u32(vdupq_n_u32(kTotal), frequency));
}

inline void encode_half(const Table &table, uint32_t *states, uint16_t *&words, const int16_t *symbols) {
    const uint16x8_t symbol = vreinterpretq_u16_s16(vld1q_s16(symbols));
    const uint16x8_t pair = vmlaq_n_u16(vdupq_n_u16(0x0100), vshrq_n_u16(symbol, 1), 0x0202);
    const auto [start, frequency] = range_of(table, pair, vtstq_u16(symbol, vdupq_n_u16(1)));
    const Lanes x = split(vld1q_u32(states), vld1q_u32(states + 4));
    const uint16x8_t spill = vcgeq_u16(vshrq_n_u16(x.high, 16 - kPrecision), frequency);
    const unsigned mask = bits_of(spill);
    vst1q_u16(words - 8, shuffled(x.low, vld1q_u8(kCollect[mask].data())));
    words -= __builtin_popcount(mask);

    store(states, {vbslq_u16(spill, x.high, x.low), vbicq_u16(x.high, spill)});
    vst1q_u32(states, advanced(vld1q_u32(states), vmovl_u16(vget_low_u16(start)), vmovl_u16(vget_low_u16(frequency))));
    vst1q_u32(states + 4, advanced(vld1q_u32(states + 4), vmovl_high_u16(start), vmovl_high_u16(frequency)));
}

} // namespace

uint16_t *encode_neon(const Model &model, const int16_t *symbols, States &states, uint16_t *words) {
    for (size_t group = model.n_groups; group-- > 0;) {
        const Table &table = model.tables[model.contexts[group]];
        uint32_t *set = &states.x[(group & (states.n_sets - 1)) * kGroup];
        encode_half(table, set + 8, words, symbols + group * kGroup + 8);
        encode_half(table, set, words, symbols + group * kGroup);
    }
    return words;
}

size_t decode_neon(const Model &model, States &states, View &words, int16_t *symbols) {
    const uint8_t *at = words.data, *const end = at + words.size;
    size_t group = 0;
    for (; group < model.n_groups && static_cast<size_t>(end - at) >= 2 * kGroup; ++group) {
        const Table &table = model.tables[model.contexts[group]];
        uint32_t *set = &states.x[(group & (states.n_sets - 1)) * kGroup];
        decode_half(table, set, at, symbols + group * kGroup);
        decode_half(table, set + 8, at, symbols + group * kGroup + 8);
    }
    words = {at, static_cast<size_t>(end - at)};
    return group;
}

} // namespace kvseq::rans
#endif
