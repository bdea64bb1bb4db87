#include "entropy/rans/kernels.h"

#include <algorithm>
#include <memory>

namespace kvseq::rans {
namespace {

// More sets hide more of the decoder's latency, and each adds about 17 bytes to the stream.
size_t choose_sets(size_t n_groups) { return n_groups >= 2048 ? 4 : n_groups >= 1024 ? 2 : 1; }

uint16_t *encode_groups(const Model &model, const int16_t *symbols, States &states, uint16_t *words) {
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

} // namespace

Frequencies normalize(const std::array<double, kSymbols> &weights) {
    double sum = 0;
    for (const double weight : weights) {
        sum += weight;
    }
    Frequencies frequencies{};
    int spare = kTotal;
    for (size_t s = 0; s < kSymbols; ++s) {
        frequencies[s] = static_cast<uint16_t>(sum > 0 ? std::max(1.0, weights[s] / sum * kTotal + 0.5) : 1.0);
        spare -= frequencies[s];
    }
    uint16_t &largest = *std::max_element(frequencies.begin(), frequencies.end());
    largest = static_cast<uint16_t>(largest + spare);
    return frequencies;
}

Table::Table(const Frequencies &frequencies) {
    uint32_t next = 0;
    for (size_t s = 0; s < kSymbols; ++s) {
        require_sound(frequencies[s] > 0 && next + frequencies[s] <= kTotal, "a frequency is out of range");
        range[s] = next | uint32_t{frequencies[s]} << 16;
        std::fill(coarse.begin() + count_of(next, 16), coarse.begin() + count_of(next + frequencies[s], 16), s);
        next += frequencies[s];
    }
    require_sound(next == kTotal, "frequencies do not add up");
    for (size_t j = 0; j < bound.size(); ++j) {
        for (size_t i = 0; i < bound[j].size(); ++i) {
            const size_t symbol = 2 * i + kBoundOffsets[j];
            bound[j][i] = static_cast<uint16_t>(symbol < kSymbols ? start(symbol) : kTotal);
        }
    }
}

Bytes encode(const Model &model, const int16_t *symbols, View extra) {
    States states;
    states.n_sets = choose_sets(model.n_groups);
    const size_t n_lanes = states.n_sets * kGroup;
    const size_t riding = std::min(extra.size, 2 * n_lanes);
    states.x.fill(kLowestState);
    for (size_t i = 0; i < riding; ++i) {
        states.x[i / 2] |= uint32_t{extra.data[i]} << 8 * (i % 2);
    }

    const size_t room = model.n_groups * kGroup + 8;
    const std::unique_ptr<uint16_t[]> scratch(new uint16_t[room]);
    const uint16_t *words = encode_groups(model, symbols, states, scratch.get() + room);

    Writer out;
    out.varint(states.n_sets);
    out.varint(extra.size);
    out.raw({extra.data + riding, extra.size - riding});
    out.raw({states.x.data(), n_lanes * sizeof(uint32_t)});
    out.raw({words, (scratch.get() + room - words) * sizeof(uint16_t)});
    return std::move(out.bytes);
}

Bytes decode(const Model &model, View stream, int16_t *symbols) {
    Reader in(stream);
    States states;
    states.n_sets = in.varint(kMostSets);
    require_sound(states.n_sets != 0 && states.n_sets != 3, "an unknown number of rANS lanes");
    const size_t n_lanes = states.n_sets * kGroup;
    const size_t n_extra = in.varint();
    const size_t riding = std::min(n_extra, 2 * n_lanes);
    const View carried = in.take(n_extra - riding);
    for (size_t lane = 0; lane < n_lanes; ++lane) {
        states.x[lane] = in.get<uint32_t>();
    }

    View words = in.rest();
    size_t done = 0;
#if KVSEQ_X86
    if (isa() >= Isa::avx2) {
        done = decode_avx2(model, states, words, symbols);
    }
#elif KVSEQ_ARM
    if (isa() == Isa::neon) {
        done = decode_neon(model, states, words, symbols);
    }
#endif
    decode_scalar(model, done, states, words, symbols);
    require_sound(words.size == 0, "a rANS stream is too long");

    Writer extra;
    for (size_t lane = 0; lane < n_lanes; ++lane) {
        require_sound(states.x[lane] >> 16 == 1, "a rANS stream ends in the wrong state");
        extra.put(static_cast<uint16_t>(states.x[lane]));
    }
    extra.bytes.resize(riding);
    extra.raw(carried);
    return std::move(extra.bytes);
}

} // namespace kvseq::rans
