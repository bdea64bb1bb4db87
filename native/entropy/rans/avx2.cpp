// The rANS kernels for AVX2. A comparison gives a mask, which is all ones in each lane where it holds. That is also the
// number -1, so adding a mask subtracts one from those lanes.
#include "entropy/rans/kernels.h"
#include "entropy/rans/shuffles.h"

#if KVSEQ_X86
#include <immintrin.h>

namespace kvseq::rans {
namespace {

KVSEQ_AVX2 inline __m128i load128(const void *at) { return _mm_loadu_si128(static_cast<const __m128i *>(at)); }
KVSEQ_AVX2 inline __m256i load256(const void *at) { return _mm256_loadu_si256(static_cast<const __m256i *>(at)); }
KVSEQ_AVX2 inline void store128(void *at, __m128i v) { _mm_storeu_si128(static_cast<__m128i *>(at), v); }
KVSEQ_AVX2 inline void store256(void *at, __m256i v) { _mm256_storeu_si256(static_cast<__m256i *>(at), v); }

// Takes each lane from `if_set` where the mask is set, and from `otherwise` elsewhere.
KVSEQ_AVX2 inline __m256i select(__m256i mask, __m256i if_set, __m256i otherwise) {
    return _mm256_blendv_epi8(otherwise, if_set, mask);
}

// ---- Decoding ----

// The 16 states of a set, each split into its high and low 16 bits. One instruction then serves a whole group.
struct SplitStates {
    __m256i high;
    __m256i low;
};

// `pair` holds each lane's index in the form of a shuffle: see kSelectFirstWord.
KVSEQ_AVX2 inline __m256i look_up(const Table::StartsByPair &starts, __m256i pair) {
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load128(starts.data())), pair);
}

// One step of the binary search: moves `n_pairs` on in each lane whose slot is not below the start there. Each step
// sets a bit of the index that is still clear, so OR serves as addition.
KVSEQ_AVX2 inline __m256i search_step(__m256i pair, __m256i slot, const Table::StartsByPair &starts, int n_pairs) {
    const __m256i stays = _mm256_cmpgt_epi16(look_up(starts, pair), slot);
    const __m256i step = _mm256_set1_epi16(static_cast<short>(n_pairs * kSelectNextWord));
    return _mm256_or_si256(pair, _mm256_andnot_si256(stays, step));
}

// Finds the pair of symbols that owns each slot, as a shuffle. Slots have 14 bits, so signed comparisons are right.
KVSEQ_AVX2 inline __m256i find_pair(const Table &table, __m256i slot) {
    // Every lane starts at pair 0, so the first step needs no look-up.
    const __m256i stays = _mm256_cmpgt_epi16(_mm256_set1_epi16(static_cast<short>(table.starts_plus_8[0])), slot);
    __m256i pair =
        select(stays, _mm256_set1_epi16(kSelectFirstWord), _mm256_set1_epi16(kSelectFirstWord + 4 * kSelectNextWord));
    pair = search_step(pair, slot, table.starts_plus_4, 2);
    return search_step(pair, slot, table.starts_plus_2, 1);
}

// Decodes a group, advances the states and `words`, and returns the symbols. kMaxGroupBytes must be readable.
KVSEQ_AVX2 inline __m256i decode_group(const Table &table, SplitStates &states, const uint8_t *&words) {
    const __m256i slot = _mm256_and_si256(states.low, _mm256_set1_epi16(kTotalSlots - 1));
    const __m256i pair = find_pair(table, slot);
    const __m256i odd_start = look_up(table.starts_plus_1, pair);
    const __m256i is_even = _mm256_cmpgt_epi16(odd_start, slot);
    const __m256i start = select(is_even, look_up(table.starts_plus_0, pair), odd_start);
    const __m256i end = select(is_even, odd_start, look_up(table.starts_plus_2, pair));
    const __m256i frequency = _mm256_sub_epi16(end, start);

    // The next state is frequency * (state >> 14) + slot - start. Since state >> 14 is 4 * high + (low >> 14), that is
    //     (4 * frequency) * high + addend,   with addend = frequency * (low >> 14) + slot - start.
    // A frequency is below 2^14 and the addend is below 4 * frequency, so every operand fits in 16 bits.
    const __m256i multiplier = _mm256_slli_epi16(frequency, kWordBits - kPrecision);
    const __m256i addend = _mm256_add_epi16(_mm256_mullo_epi16(frequency, _mm256_srli_epi16(states.low, kPrecision)),
                                            _mm256_sub_epi16(slot, start));
    const __m256i low = _mm256_add_epi16(_mm256_mullo_epi16(multiplier, states.high), addend);
    // The addition carried unless low >= addend. Adding that mask, in place of the carry, gives one too few.
    const __m256i no_carry = _mm256_cmpeq_epi16(_mm256_max_epu16(low, addend), low);
    const __m256i minus_one = _mm256_set1_epi16(-1);
    const __m256i high_minus_one = _mm256_add_epi16(_mm256_mulhi_epu16(multiplier, states.high), no_carry);

    // A lane whose high word is zero refills. Packing works within each 128 bits, so the four bytes of `refill_bits`
    // stand for lanes 0-7, 0-7, 8-15 and 8-15. Each lane thus counts twice, once for each byte of its word.
    const __m256i refill = _mm256_cmpeq_epi16(high_minus_one, minus_one);
    const auto refill_bits = static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_packs_epi16(refill, refill)));
    const uint32_t lower_lanes = refill_bits & 0xff;
    const uint32_t upper_lanes = refill_bits >> 24;
    const uint8_t *upper_words = words + kWordBytes * _mm_popcnt_u32(lower_lanes);
    const __m256i next_words = _mm256_set_m128i(load128(upper_words), load128(words));
    const __m256i expand = _mm256_set_m128i(load128(kExpand[upper_lanes].data()), load128(kExpand[lower_lanes].data()));
    words += _mm_popcnt_u32(refill_bits);
    states.high = select(refill, low, _mm256_sub_epi16(high_minus_one, minus_one));
    states.low = select(refill, _mm256_shuffle_epi8(next_words, expand), low);

    // The high byte of `pair` is 2i + 1, which is the pair's odd symbol.
    return _mm256_add_epi16(_mm256_srli_epi16(pair, 8), is_even);
}

// Decodes NSets groups at a time, with the states in registers. The model is a copy for the same reason: a store of
// symbols could otherwise alias it.
template <size_t NSets>
KVSEQ_AVX2 size_t decode_with_sets(const Model model, States &states, View &stream, int16_t *symbols) {
    constexpr size_t kLanes = NSets * kGroupSize;
    std::array<uint16_t, kLanes> high{};
    std::array<uint16_t, kLanes> low{};
    for (size_t lane = 0; lane < kLanes; ++lane) {
        high[lane] = static_cast<uint16_t>(states.lanes[lane] >> kWordBits);
        low[lane] = static_cast<uint16_t>(states.lanes[lane]);
    }
    SplitStates sets[NSets];
    for (size_t set = 0; set < NSets; ++set) {
        sets[set] = {load256(&high[set * kGroupSize]), load256(&low[set * kGroupSize])};
    }

    const uint8_t *words = stream.data;
    const uint8_t *const end = words + stream.size;
    size_t group = 0;
    while (group + NSets <= model.n_groups && static_cast<size_t>(end - words) >= NSets * kMaxGroupBytes) {
#pragma GCC unroll 4
        for (size_t set = 0; set < NSets; ++set) {
            const Table &table = model.tables[model.contexts[group + set]];
            store256(symbols + (group + set) * kGroupSize, decode_group(table, sets[set], words));
        }
        group += NSets;
    }

    for (size_t set = 0; set < NSets; ++set) {
        store256(&high[set * kGroupSize], sets[set].high);
        store256(&low[set * kGroupSize], sets[set].low);
    }
    for (size_t lane = 0; lane < kLanes; ++lane) {
        states.lanes[lane] = (uint32_t{high[lane]} << kWordBits) | low[lane];
    }
    stream = {words, static_cast<size_t>(end - words)};
    return group;
}

// ---- Encoding ----

// Gives state / frequency, rounded down, for quotients below 2^18. AVX2 has no integer division, so this estimates in
// single precision and corrects by the remainder.
KVSEQ_AVX2 inline __m256i divide(__m256i state, __m256i frequency) {
    // The conversion is signed, so the state is halved for it and doubled after. That and the rounding to 24 bits
    // leave the estimate within one of the quotient.
    const __m256 halved = _mm256_cvtepi32_ps(_mm256_srli_epi32(state, 1));
    const __m256 ratio = _mm256_div_ps(_mm256_add_ps(halved, halved), _mm256_cvtepi32_ps(frequency));
    const __m256i estimate = _mm256_cvttps_epi32(ratio);
    const __m256i remainder = _mm256_sub_epi32(state, _mm256_mullo_epi32(estimate, frequency));
    const __m256i too_high = _mm256_srai_epi32(remainder, 31);
    const __m256i too_low = _mm256_cmpgt_epi32(remainder, _mm256_sub_epi32(frequency, _mm256_set1_epi32(1)));
    return _mm256_sub_epi32(_mm256_add_epi32(estimate, too_high), too_low);
}

// Encodes eight symbols into eight 32-bit states, and returns the new first word of the stream.
KVSEQ_AVX2 inline uint16_t *encode_eight(const Table &table, const int16_t *symbols, uint32_t *states,
                                         uint16_t *words) {
    // A permutation looks up eight entries, by the low three bits of the symbol. The fourth bit picks between two.
    const __m256i symbol = _mm256_cvtepu16_epi32(load128(symbols));
    const __m256i range = select(_mm256_cmpgt_epi32(symbol, _mm256_set1_epi32(7)),
                                 _mm256_permutevar8x32_epi32(load256(&table.ranges[8]), symbol),
                                 _mm256_permutevar8x32_epi32(load256(table.ranges.data()), symbol));
    const __m256i low_word_mask = _mm256_set1_epi32(0xffff);
    const __m256i start = _mm256_and_si256(range, low_word_mask);
    const __m256i frequency = _mm256_srli_epi32(range, 16);

    // A lane that coding would take past 2^32 first emits its low word.
    __m256i state = load256(states);
    const __m256i has_room = _mm256_cmpgt_epi32(frequency, _mm256_srli_epi32(state, 32 - kPrecision));
    const uint32_t emit_bits = 0xff ^ static_cast<uint32_t>(_mm256_movemask_ps(_mm256_castsi256_ps(has_room)));
    const __m256i low = _mm256_and_si256(state, low_word_mask);
    const __m128i low_words = _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
    store128(words - kShuffleLanes, _mm_shuffle_epi8(low_words, load128(kCompress[emit_bits].data())));
    state = select(has_room, state, _mm256_srli_epi32(state, kWordBits));

    // With q = state / frequency, the next state is q * kTotalSlots + state % frequency + start, which equals
    // state + start + q * (kTotalSlots - frequency).
    const __m256i growth =
        _mm256_mullo_epi32(divide(state, frequency), _mm256_sub_epi32(_mm256_set1_epi32(kTotalSlots), frequency));
    store256(states, _mm256_add_epi32(_mm256_add_epi32(state, start), growth));
    return words - _mm_popcnt_u32(emit_bits);
}

// The model and the number of sets are copied, so that the stores of words and states cannot alias them.
KVSEQ_AVX2 uint16_t *encode_groups(const Model model, const int16_t *symbols, States &states, uint16_t *words) {
    const size_t set_mask = states.n_sets - 1;
    for (size_t group = model.n_groups; group-- > 0;) {
        const Table &table = model.tables[model.contexts[group]];
        uint32_t *set = &states.lanes[(group & set_mask) * kGroupSize];
        words = encode_eight(table, symbols + group * kGroupSize + 8, set + 8, words);
        words = encode_eight(table, symbols + group * kGroupSize, set, words);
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
        return decode_with_sets<1>(model, states, words, symbols);
    case 2:
        return decode_with_sets<2>(model, states, words, symbols);
    default:
        return decode_with_sets<4>(model, states, words, symbols);
    }
}

} // namespace kvseq::rans
#endif
