// The inner loops of rANS, for each instruction set. The scalar kernels define the format, and the others must give
// the same bytes and symbols.
#pragma once

#include "base/cpu.h"
#include "entropy/rans/rans.h"

namespace kvseq::rans {

// A state lies in [kMinState, 2^32) between symbols. It is renormalized by one 16-bit word at a time, and one word
// is always enough, since a symbol carries at most kPrecision bits.
constexpr int kWordBits = 16;
constexpr size_t kWordBytes = kWordBits / 8;
constexpr uint32_t kMinState = 1U << kWordBits;
// A group takes at most one word for each lane.
constexpr size_t kMaxGroupBytes = kGroupSize * kWordBytes;

constexpr size_t kMaxSets = 4;

// The interleaved states. A set is the 16 lanes that code one group, and groups take the sets in turn.
struct States {
    size_t n_sets = 1; // 1, 2 or 4
    alignas(32) std::array<uint32_t, kMaxSets * kGroupSize> lanes{};

    size_t n_lanes() const { return n_sets * kGroupSize; }
    // The mask takes the remainder by n_sets, which is a power of two.
    uint32_t *set_for(size_t group) { return &lanes[(group & (n_sets - 1)) * kGroupSize]; }
};

// An encoder takes the last group first, writes words downwards from `words`, and returns the first word of the
// stream. It stores whole vectors, so it may overwrite up to kEncoderSlackWords words below that.
constexpr size_t kEncoderSlackWords = 8;
uint16_t *encode_scalar(const Model &model, const int16_t *symbols, States &states, uint16_t *words);

// A decoder advances `words` past what it has read. The scalar one decodes all groups from `first_group` on. A vector
// decoder loads whole vectors, so it stops where it might read past the words, and returns how many groups it decoded.
void decode_scalar(const Model &model, size_t first_group, States &states, View &words, int16_t *symbols);

#if KVSEQ_X86
uint16_t *encode_avx2(const Model &model, const int16_t *symbols, States &states, uint16_t *words);
size_t decode_avx2(const Model &model, States &states, View &words, int16_t *symbols);
#elif KVSEQ_ARM
uint16_t *encode_neon(const Model &model, const int16_t *symbols, States &states, uint16_t *words);
size_t decode_neon(const Model &model, States &states, View &words, int16_t *symbols);
#endif

} // namespace kvseq::rans
