// The byte shuffles of the vector kernels. A shuffle is 16 bytes: for each byte of the result, the index of the source
// byte to put there. So it can rearrange eight 16-bit words, or look eight of them up in a table of eight.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvseq::rans {

constexpr size_t kShuffleLanes = 8;

// The 16-bit lane of a shuffle that selects word i is the two byte indices 2i and 2i + 1. Read as a little-endian
// number, that is kSelectFirstWord + i * kSelectNextWord.
constexpr uint16_t kSelectFirstWord = 0x0100;
constexpr uint16_t kSelectNextWord = 0x0202;

using Shuffle = std::array<uint8_t, 2 * kShuffleLanes>;
// Indexed by a mask, in which bit i stands for lane i.
using ShuffleByMask = std::array<Shuffle, 1U << kShuffleLanes>;

constexpr void select_word(Shuffle &shuffle, size_t from, size_t to) {
    shuffle[2 * to] = static_cast<uint8_t>(2 * from);
    shuffle[2 * to + 1] = static_cast<uint8_t>(2 * from + 1);
}

constexpr ShuffleByMask make_expand_shuffles() {
    ShuffleByMask shuffles{};
    for (unsigned mask = 0; mask < shuffles.size(); ++mask) {
        size_t word = 0;
        for (size_t lane = 0; lane < kShuffleLanes; ++lane) {
            if ((mask & (1U << lane)) != 0) {
                select_word(shuffles[mask], word, lane);
                ++word;
            }
        }
    }
    return shuffles;
}

constexpr ShuffleByMask make_compress_shuffles() {
    ShuffleByMask shuffles{};
    for (unsigned mask = 0; mask < shuffles.size(); ++mask) {
        size_t word = kShuffleLanes - __builtin_popcount(mask);
        for (size_t lane = 0; lane < kShuffleLanes; ++lane) {
            if ((mask & (1U << lane)) != 0) {
                select_word(shuffles[mask], lane, word);
                ++word;
            }
        }
    }
    return shuffles;
}

// For decoders: gives the stream's next words, in order, to the lanes in the mask. The other lanes get junk.
alignas(16) inline constexpr ShuffleByMask kExpand = make_expand_shuffles();
// For encoders, which write downwards: packs the masked lanes' words, in order, at the vector's top, above junk.
alignas(16) inline constexpr ShuffleByMask kCompress = make_compress_shuffles();

} // namespace kvseq::rans
