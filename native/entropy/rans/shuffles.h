// The byte shuffles that move words between a stream and the lanes that need one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace kvseq::rans {

using Shuffle = std::array<uint8_t, 16>;

// For each mask of 8 lanes, the shuffle that deals words out to those lanes or, with `collect`,
// moves those lanes' words to the top.
constexpr std::array<Shuffle, 256> make_shuffles(bool collect) {
    std::array<Shuffle, 256> shuffles{};
    for (unsigned mask = 0; mask < 256; ++mask) {
        size_t word = collect ? 8 - __builtin_popcount(mask) : 0;
        for (size_t lane = 0; lane < 8; ++lane) {
            if (mask >> lane & 1) {
                const size_t to = collect ? word : lane, from = collect ? lane : word;
                shuffles[mask][2 * to] = static_cast<uint8_t>(2 * from);
                shuffles[mask][2 * to + 1] = static_cast<uint8_t>(2 * from + 1);
                ++word;
            }
        }
    }
    return shuffles;
}

alignas(16) inline constexpr auto kDeal = make_shuffles(false);
alignas(16) inline constexpr auto kCollect = make_shuffles(true);

} // namespace kvseq::rans
