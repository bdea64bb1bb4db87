// The framing of a rANS stream, and the choice of kernel.
#include "entropy/rans/rans.h"

#include "entropy/rans/kernels.h"

#include <algorithm>
#include <memory>

namespace kvseq::rans {
namespace {

// The encoder may start a lane at any state in [kMinState, 2 * kMinState), and the decoder ends at that state. So the
// low word of each lane carries two of the extra bytes.
size_t count_bytes_in_states(size_t n_extra, const States &states) {
    return std::min(n_extra, kWordBytes * states.n_lanes());
}

// More sets hide more of the decoder's latency. Each adds about 17 bytes, which only a long stream can afford.
size_t choose_n_sets(size_t n_groups) {
    constexpr size_t kMinGroupsPerSet = 512;
    if (n_groups >= 4 * kMinGroupsPerSet) {
        return 4;
    }
    if (n_groups >= 2 * kMinGroupsPerSet) {
        return 2;
    }
    return 1;
}

uint16_t *encode_with_best_isa(const Model &model, const int16_t *symbols, States &states, uint16_t *words) {
#if KVSEQ_X86
    if (isa() >= Isa::avx2) {
        return encode_avx2(model, symbols, states, words);
    }
#elif KVSEQ_ARM
    if (isa() == Isa::neon) {
        return encode_neon(model, symbols, states, words);
    }
#endif
    return encode_scalar(model, symbols, states, words);
}

// Returns how many groups it decoded, which is none without a vector unit.
size_t decode_with_vectors([[maybe_unused]] const Model &model, [[maybe_unused]] States &states,
                           [[maybe_unused]] View &words, [[maybe_unused]] int16_t *symbols) {
#if KVSEQ_X86
    if (isa() >= Isa::avx2) {
        return decode_avx2(model, states, words, symbols);
    }
#elif KVSEQ_ARM
    if (isa() == Isa::neon) {
        return decode_neon(model, states, words, symbols);
    }
#endif
    return 0;
}

void decode_with_best_isa(const Model &model, States &states, View words, int16_t *symbols) {
    // The vector code stops where it might read past the words, and at a low rate many groups come after that. So it
    // gets a padded copy.
    constexpr size_t kPaddingBytes = kMaxSets * kMaxGroupBytes;
    Bytes padded(words.size + kPaddingBytes);
    std::copy_n(words.data, words.size, padded.begin());
    View unread = padded;
    const size_t n_decoded = decode_with_vectors(model, states, unread, symbols);
    require_valid(unread.size >= kPaddingBytes, "a rANS stream is too short");

    unread.size -= kPaddingBytes;
    decode_scalar(model, n_decoded, states, unread, symbols);
    require_valid(unread.size == 0, "a rANS stream is too long");
}

} // namespace

Bytes encode(const Model &model, const int16_t *symbols, View extra) {
    States states;
    states.n_sets = choose_n_sets(model.n_groups);
    states.lanes.fill(kMinState);
    const size_t n_in_states = count_bytes_in_states(extra.size, states);
    for (size_t i = 0; i < n_in_states; ++i) {
        states.lanes[i / kWordBytes] |= uint32_t{extra.data[i]} << (8 * (i % kWordBytes));
    }

    // Unlike a vector, this buffer is not zeroed first. Most of it is never touched.
    const size_t capacity = model.n_groups * kGroupSize + kEncoderSlackWords;
    const std::unique_ptr<uint16_t[]> buffer(new uint16_t[capacity]);
    uint16_t *const words_end = buffer.get() + capacity;
    const uint16_t *words = encode_with_best_isa(model, symbols, states, words_end);

    Writer out;
    out.varint(states.n_sets);
    out.varint(extra.size);
    out.raw({extra.data + n_in_states, extra.size - n_in_states});
    out.raw({states.lanes.data(), states.n_lanes() * sizeof(uint32_t)});
    out.raw({words, (words_end - words) * kWordBytes});
    return std::move(out.bytes);
}

Bytes decode(const Model &model, View stream, int16_t *symbols) {
    Reader in(stream);
    States states;
    states.n_sets = in.varint(kMaxSets);
    require_valid(states.n_sets == 1 || states.n_sets == 2 || states.n_sets == 4, "an unknown number of rANS lanes");
    const size_t n_extra = in.varint();
    const size_t n_in_states = count_bytes_in_states(n_extra, states);
    const View carried = in.take(n_extra - n_in_states);
    for (size_t lane = 0; lane < states.n_lanes(); ++lane) {
        states.lanes[lane] = in.get<uint32_t>();
    }

    decode_with_best_isa(model, states, in.rest(), symbols);

    Writer extra;
    for (size_t lane = 0; lane < states.n_lanes(); ++lane) {
        require_valid(states.lanes[lane] >> kWordBits == 1, "a rANS stream ends in the wrong state");
        extra.put(static_cast<uint16_t>(states.lanes[lane]));
    }
    extra.bytes.resize(n_in_states);
    extra.raw(carried);
    return std::move(extra.bytes);
}

} // namespace kvseq::rans
