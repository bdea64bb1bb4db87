#include "entropy/rans/kernels.h"
#include "entropy/rans/shuffles.h"

#if KVSEQ_X86
#include <immintrin.h>

namespace kvseq::rans {
namespace {

KVSEQ_AVX2 inline __m128i load128(const void *at) { return _mm_loadu_si128(static_cast<const __m128i *>(at)); }
KVSEQ_AVX2 inline __m256i load256(const void *at) { return _mm256_loadu_si256(static_cast<const __m256i *>(at)); }
KVSEQ_AVX2 inline void store256(void *at, __m256i v) { _mm256_storeu_si256(static_cast<__m256i *>(at), v); }

KVSEQ_AVX2 inline __m256i look_up(const std::array<uint16_t, 8> &entries, __m256i index) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load128(entries.data())), index);
}

// 16 states, as their high and low halves.
struct Set {
    __m256i high, low;
};

KVSEQ_AVX2 inline __m256i decode_group(const Table &table, Set &set, const uint8_t *&words) {
    const __m256i slot = _mm256_and_si256(set.low, _mm256_set1_epi16(kTotal - 1));

    // Three steps find the pair of symbols (2i, 2i + 1). `pair` holds i as a byte shuffle: 0x0100 + 0x0202 i.
    const __m256i in_first_half = _mm256_cmpgt_epi16(_mm256_set1_epi16(static_cast<short>(table.bound[4][0])), slot);
    __m256i pair = _mm256_blendv_epi8(_mm256_set1_epi16(0x0908), _mm256_set1_epi16(0x0100), in_first_half);
    pair = _mm256_or_si256(
        pair, _mm256_andnot_si256(_mm256_cmpgt_epi16(look_up(table.bound[3], pair), slot), _mm256_set1_epi16(0x0404)));
    pair = _mm256_or_si256(
        pair, _mm256_andnot_si256(_mm256_cmpgt_epi16(look_up(table.bound[2], pair), slot), _mm256_set1_epi16(0x0202)));
    const __m256i middle = look_up(table.bound[1], pair);
    const __m256i is_even = _mm256_cmpgt_epi16(middle, slot);
    const __m256i start = _mm256_blendv_epi8(middle, look_up(table.bound[0], pair), is_even);
    const __m256i end = _mm256_blendv_epi8(look_up(table.bound[2], pair), middle, is_even);
    const __m256i frequency = _mm256_sub_epi16(end, start);

    // x = frequency * (x >> 14) + slot - start = 4 * frequency * high + small, and both terms' factors fit 16 bits.
    const __m256i quadruple = _mm256_slli_epi16(frequency, 16 - kPrecision);
    const __m256i small = _mm256_add_epi16(_mm256_mullo_epi16(frequency, _mm256_srli_epi16(set.low, kPrecision)),
                                           _mm256_sub_epi16(slot, start));
    const __m256i product = _mm256_mullo_epi16(quadruple, set.high);
    const __m256i low = _mm256_add_epi16(product, small);
    const __m256i no_carry = _mm256_cmpeq_epi16(_mm256_max_epu16(low, small), low);
    const __m256i all_ones = _mm256_set1_epi16(-1);
    const __m256i high_less_one = _mm256_add_epi16(_mm256_mulhi_epu16(quadruple, set.high), no_carry);

    const __m256i refill = _mm256_cmpeq_epi16(high_less_one, all_ones);
    const auto mask = static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_packs_epi16(refill, refill)));
    const uint32_t first = mask & 0xff, second = mask >> 24;
    const __m256i fetched = _mm256_set_m128i(load128(words + size_t{2} * _mm_popcnt_u32(first)), load128(words));
    const __m256i deal = _mm256_set_m128i(load128(kDeal[second].data()), load128(kDeal[first].data()));
    words += _mm_popcnt_u32(mask); // the mask holds each lane twice, and a word is two bytes
    set.high = _mm256_blendv_epi8(_mm256_sub_epi16(high_less_one, all_ones), low, refill);
    set.low = _mm256_blendv_epi8(low, _mm256_shuffle_epi8(fetched, deal), refill);
    return _mm256_add_epi16(_mm256_srli_epi16(pair, 8), is_even);
}

template <size_t NSets>
KVSEQ_AVX2 size_t decode_rounds(const Model model, States &states, View &stream, int16_t *symbols) {
    std::array<uint16_t, NSets * kGroup> high{}, low{};
    for (size_t lane = 0; lane < high.size(); ++lane) {
        high[lane] = static_cast<uint16_t>(states.x[lane] >> 16);
        low[lane] = static_cast<uint16_t>(states.x[lane]);
    }
    Set sets[NSets];
    for (size_t s = 0; s < NSets; ++s) {
        sets[s] = {load256(&high[s * kGroup]), load256(&low[s * kGroup])};
    }
    const uint8_t *words = stream.data;
    const uint8_t *const end = words + stream.size;
    size_t group = 0;
    for (; group + NSets <= model.n_groups && static_cast<size_t>(end - words) >= NSets * kGroup * 2; group += NSets) {
#pragma GCC unroll 4
        for (size_t s = 0; s < NSets; ++s) {
            store256(symbols + (group + s) * kGroup,
                     decode_group(model.tables[model.contexts[group + s]], sets[s], words));
        }
    }
    for (size_t s = 0; s < NSets; ++s) {
        store256(&high[s * kGroup], sets[s].high);
        store256(&low[s * kGroup], sets[s].low);
    }
    for (size_t lane = 0; lane < high.size(); ++lane) {
        states.x[lane] = uint32_t{high[lane]} << 16 | low[lane];
    }
    stream = {words, static_cast<size_t>(end - words)};
    return group;
}

KVSEQ_AVX2 inline uint16_t *encode_eight(const Table &table, const int16_t *symbols, uint32_t *states,
                                         uint16_t *words) {
    const __m256i symbol = _mm256_cvtepu16_epi32(load128(symbols));
    const __m256i low_word = _mm256_set1_epi32(0xffff);
    const __m256i range = _mm256_blendv_epi8(_mm256_permutevar8x32_epi32(load256(table.range.data()), symbol),
                                             _mm256_permutevar8x32_epi32(load256(&table.range[8]), symbol),
                                             _mm256_cmpgt_epi32(symbol, _mm256_set1_epi32(7)));
    const __m256i frequency = _mm256_srli_epi32(range, 16);

    __m256i x = load256(states);
    const __m256i keep = _mm256_cmpgt_epi32(frequency, _mm256_srli_epi32(x, 32 - kPrecision));
    const uint32_t spill = 0xff ^ static_cast<uint32_t>(_mm256_movemask_ps(_mm256_castsi256_ps(keep)));
    const __m256i lows = _mm256_and_si256(x, low_word);
    const __m128i packed = _mm_packus_epi32(_mm256_castsi256_si128(lows), _mm256_extracti128_si256(lows, 1));
    _mm_storeu_si128(reinterpret_cast<__m128i *>(words - 8), _mm_shuffle_epi8(packed, load128(kCollect[spill].data())));
    x = _mm256_blendv_epi8(_mm256_srli_epi32(x, 16), x, keep);

    // The quotient is below 2^18, so single precision is off by at most one. Dropping x's last bit
    // keeps it positive as a signed number, and costs at most one more.
    const __m256 half = _mm256_cvtepi32_ps(_mm256_srli_epi32(x, 1));
    __m256i quotient = _mm256_cvttps_epi32(_mm256_div_ps(_mm256_add_ps(half, half), _mm256_cvtepi32_ps(frequency)));
    const __m256i remainder = _mm256_sub_epi32(x, _mm256_mullo_epi32(quotient, frequency));
    const __m256i too_high = _mm256_srai_epi32(remainder, 31);
    const __m256i too_low = _mm256_cmpgt_epi32(remainder, _mm256_sub_epi32(frequency, _mm256_set1_epi32(1)));
    quotient = _mm256_sub_epi32(_mm256_add_epi32(quotient, too_high), too_low);
    const __m256i gain = _mm256_mullo_epi32(quotient, _mm256_sub_epi32(_mm256_set1_epi32(kTotal), frequency));
    store256(states, _mm256_add_epi32(_mm256_add_epi32(x, _mm256_and_si256(range, low_word)), gain));
    return words - _mm_popcnt_u32(spill);
}

KVSEQ_AVX2 uint16_t *encode_groups(const Model model, const int16_t *symbols, States &states, uint16_t *words) {
    const size_t last_set = states.n_sets - 1;
    for (size_t group = model.n_groups; group-- > 0;) {
        const Table &table = model.tables[model.contexts[group]];
        uint32_t *set = &states.x[(group & last_set) * kGroup];
        words = encode_eight(table, symbols + group * kGroup + 8, set + 8, words);
        words = encode_eight(table, symbols + group * kGroup, set, words);
    }
    return words;
}

} // namespace

uint16_t *encode_avx2(const Model &model, const int16_t *symbols, States &states, uint16_t *words) {
    return encode_groups(model, symbols, states, words);
}

size_t decode_avx2(const Model &model, States &states, View &words, int16_t *symbols) {
    switch (states.n_sets) {
    case 1:
        return decode_rounds<1>(model, states, words, symbols);
    case 2:
        return decode_rounds<2>(model, states, words, symbols);
    default:
        return decode_rounds<4>(model, states, words, symbols);
    }
}

} // namespace kvseq::rans
#endif
