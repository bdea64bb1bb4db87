// A floating-point sum that vectorizes, and yet gives the same bits on every instruction set.
#pragma once

#include <array>
#include <cstddef>

namespace kvseq::codec::lossy {

// Returns term(0) + ... + term(count - 1), added in an order that does not depend on the width of the CPU's vectors.
// `count` is a multiple of 16.
template <class Term> float ordered_sum(size_t count, const Term &term) {
    constexpr size_t kLanes = 16;
    std::array<float, kLanes> lanes{};
    for (size_t first = 0; first < count; first += kLanes) {
        // GCC would otherwise unroll this loop before it tries to vectorize it.
#pragma GCC unroll 1
        for (size_t lane = 0; lane < kLanes; ++lane) {
            lanes[lane] += term(first + lane);
        }
    }
    float sum = 0;
    for (const float lane : lanes) {
        sum += lane;
    }
    return sum;
}

} // namespace kvseq::codec::lossy
