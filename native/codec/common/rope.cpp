#include "codec/common/rope.h"

#include "base/cpu.h"

#include <algorithm>
#include <cmath>

namespace kvseq::codec {
namespace {

constexpr float kForward = 1;
constexpr float kBackward = -1;

// The rotations of one position.
struct Angles {
    const float *cosines;
    const float *sines;
    size_t n_pairs;
    float direction;
};

// Rotates each pair (x[i], y[i]).
void rotate_split_pairs(float *__restrict x, float *__restrict y, const Angles &angles) {
    for (size_t i = 0; i < angles.n_pairs; ++i) {
        const float a = x[i];
        const float b = y[i];
        const float sine = angles.direction * angles.sines[i];
        x[i] = a * angles.cosines[i] - b * sine;
        y[i] = a * sine + b * angles.cosines[i];
    }
}

// Rotates each pair (x[2i], x[2i + 1]).
void rotate_adjacent_pairs(float *__restrict x, const Angles &angles) {
    for (size_t i = 0; i < angles.n_pairs; ++i) {
        const float a = x[2 * i];
        const float b = x[2 * i + 1];
        const float sine = angles.direction * angles.sines[i];
        x[2 * i] = a * angles.cosines[i] - b * sine;
        x[2 * i + 1] = a * sine + b * angles.cosines[i];
    }
}

std::vector<Pairing> possible_pairings(const Heads &heads, size_t n_pairs) {
    std::vector<Pairing> pairings{Pairing::none, Pairing::adjacent, Pairing::halves};
    const bool rotates_whole_head = 2 * n_pairs >= heads.head_k;
    if (!rotates_whole_head) {
        pairings.push_back(Pairing::adjacent_last);
        pairings.push_back(Pairing::halves_last);
    }
    return pairings;
}

// The squared length of the sum of the rows' first `width` values. Infinity and NaN count as 0.
double energy_of_sum(Rows<const float> rows, size_t n_rows, size_t width) {
    std::vector<float> sums(width);
    for (size_t row = 0; row < n_rows; ++row) {
        for (size_t c = 0; c < width; ++c) {
            sums[c] += std::isfinite(rows[row][c]) ? rows[row][c] : 0;
        }
    }
    double energy = 0;
    for (const double sum : sums) {
        energy += sum * sum;
    }
    return energy;
}

} // namespace

Rope::Rope(const std::vector<float> &frequencies, size_t first, size_t count, Pool &pool)
    : first_(first), n_pairs_(frequencies.size()), table_(2 * n_pairs_ * count) {
    constexpr size_t kRowsPerTask = 256;
    pool.each(ceil_div(count, kRowsPerTask), [&](size_t task) {
        const size_t end = std::min(count, (task + 1) * kRowsPerTask);
        for (size_t row = task * kRowsPerTask; row < end; ++row) {
            float *cosines = table_.data() + 2 * row * n_pairs_;
            float *sines = cosines + n_pairs_;
            for (size_t pair = 0; pair < n_pairs_; ++pair) {
                const double angle = static_cast<double>(first + row) * frequencies[pair];
                cosines[pair] = static_cast<float>(std::cos(angle));
                sines[pair] = static_cast<float>(std::sin(angle));
            }
        }
    });
}

void Rope::rotate(const Heads &heads, size_t position, float *row, float direction) const {
    if (heads.pairing == Pairing::none) {
        return;
    }
    const bool is_adjacent = heads.pairing == Pairing::adjacent || heads.pairing == Pairing::adjacent_last;
    const bool ends_head = heads.pairing == Pairing::adjacent_last || heads.pairing == Pairing::halves_last;
    const size_t first_channel = ends_head ? heads.head_k - 2 * n_pairs_ : 0;
    const float *cosines = table_.data() + 2 * (position - first_) * n_pairs_;
    vectorized([=, n_heads = heads.n_heads, head_size = heads.head_k, n_pairs = n_pairs_] {
        const Angles angles{cosines, cosines + n_pairs, n_pairs, direction};
        for (size_t head = 0; head < n_heads; ++head) {
            float *channels = row + head * head_size + first_channel;
            if (is_adjacent) {
                rotate_adjacent_pairs(channels, angles);
            } else {
                rotate_split_pairs(channels, channels + n_pairs, angles);
            }
        }
    });
}

void Rope::undo(const Slice &slice, size_t first, size_t count, Rows<float> rows) const {
    for (size_t row = 0; row < count; ++row) {
        rotate(slice, first + row, rows[row], kBackward);
    }
}

void Rope::apply(const Slice &slice, size_t first, size_t count, Rows<float> rows) const {
    for (size_t row = 0; row < count; ++row) {
        rotate(slice, first + row, rows[row], kForward);
    }
}

void detect_pairing(Geometry &geometry, const state::Kv &kv, size_t first, size_t last, Pool &pool) {
    constexpr size_t kMaxSampleTokens = 128;
    const size_t count = std::min(last - first, kMaxSampleTokens);
    const size_t sample_first = last - count;
    const Rope rope(geometry.frequencies, sample_first, count, pool);

    pool.each(geometry.layers.size(), [&](size_t layer) {
        Slice slice = geometry.whole(layer);
        std::vector<float> values(count * slice.width());
        const Rows<float> rows{values.data(), slice.width()};
        double best_energy = 0;
        for (const Pairing pairing : possible_pairings(slice, geometry.frequencies.size())) {
            slice.pairing = pairing;
            read_values(kv, slice, sample_first, count, rows);
            rope.undo(slice, sample_first, count, rows);
            const double energy = energy_of_sum(rows, count, slice.width_k());
            if (energy > best_energy) {
                best_energy = energy;
                geometry.layers[layer].pairing = pairing;
            }
        }
    });
}

void move_positions(const Geometry &geometry, const state::Kv &from, size_t from_first, const state::Kv &to,
                    size_t to_first, size_t count, Pool &pool) {
    constexpr size_t kRowsAtOnce = 64; // few enough to stay in the CPU's cache
    const Rope old_rope(geometry.frequencies, from_first, count, pool);
    const Rope new_rope(geometry.frequencies, to_first, count, pool);

    pool.each(geometry.layers.size(), [&](size_t layer) {
        const Slice slice = geometry.whole(layer);
        std::vector<float> values(kRowsAtOnce * slice.width());
        const Rows<float> rows{values.data(), slice.width()};
        for (size_t offset = 0; offset < count; offset += kRowsAtOnce) {
            const size_t n_rows = std::min(kRowsAtOnce, count - offset);
            read_values(from, slice, from_first + offset, n_rows, rows);
            old_rope.undo(slice, from_first + offset, n_rows, rows);
            new_rope.apply(slice, to_first + offset, n_rows, rows);
            write_values(to, slice, to_first + offset, n_rows, rows);
        }
    });
}

} // namespace kvseq::codec
