// What each instruction set provides. The scalar kernels define the format.
#pragma once

#include "base/cpu.h"
#include "entropy/rans/rans.h"

namespace kvseq::rans {

constexpr size_t kMostSets = 4;
constexpr uint32_t kLowestState = 1U << 16;

// Group g uses the 16 states of set g % n_sets. A round is one group for each set.
struct States {
    size_t n_sets = 1;
    alignas(32) std::array<uint32_t, kMostSets * kGroup> x{};
};

// Encoders take the last group first, and write words downwards from `words`. They may scribble on
// the 8 words below the pointer that they return.
uint16_t *encode_scalar(const Model &model, const int16_t *symbols, States &states, uint16_t *words);

// Decoders advance `words`. The scalar one takes all groups from `first`.
void decode_scalar(const Model &model, size_t first, States &states, View &words, int16_t *symbols);

#if KVSEQ_X86
uint16_t *encode_avx2(const Model &model, const int16_t *symbols, States &states, uint16_t *words);
// Stops before a round that could read past the words, and returns how many groups it decoded.
size_t decode_avx2(const Model &model, States &states, View &words, int16_t *symbols);
#elif KVSEQ_ARM
uint16_t *encode_neon(const Model &model, const int16_t *symbols, States &states, uint16_t *words);
size_t decode_neon(const Model &model, States &states, View &words, int16_t *symbols);
#endif

} // namespace kvseq::rans
