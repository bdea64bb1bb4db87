#include "codec/common/rope.h"

#include "base/cpu.h"

#include <algorithm>
#include <cmath>

namespace kvseq::codec {
namespace {

void turn_halves(float *__restrict x, float *__restrict y, const float *cosines, const float *sines, size_t count,
                 float sign) {
    for (size_t i = 0; i < count; ++i) {
        const float a = x[i], b = y[i], sine = sign * sines[i];
        x[i] = a * cosines[i] - b * sine;
        y[i] = a * sine + b * cosines[i];
    }
}

void turn_neighbours(float *__restrict x, const float *cosines, const float *sines, size_t count, float sign) {
    for (size_t i = 0; i < count; ++i) {
        const float a = x[2 * i], b = x[2 * i + 1], sine = sign * sines[i];
        x[2 * i] = a * cosines[i] - b * sine;
        x[2 * i + 1] = a * sine + b * cosines[i];
    }
}

} // namespace

Rope::Rope(const std::vector<float> &frequencies, size_t first, size_t count, Pool &pool)
    : first_(first), n_pairs_(frequencies.size()), table_(2 * n_pairs_ * count) {
    constexpr size_t kShare = 256;
    pool.each(count_of(count, kShare), [&](size_t share) {
        for (size_t t = share * kShare; t < std::min(count, (share + 1) * kShare); ++t) {
            for (size_t i = 0; i < n_pairs_; ++i) {
                const double angle = static_cast<double>(first + t) * frequencies[i];
                table_[2 * t * n_pairs_ + i] = static_cast<float>(std::cos(angle));
                table_[(2 * t + 1) * n_pairs_ + i] = static_cast<float>(std::sin(angle));
            }
        }
    });
}

void Rope::turn(const Heads &heads, size_t n_heads, size_t position, float *row, float sign) const {
    const float *cosines = table_.data() + 2 * (position - first_) * n_pairs_, *sines = cosines + n_pairs_;
    const size_t offset = heads.pairing >= Pairing::adjacent_last ? heads.head_k - 2 * n_pairs_ : 0;
    vectorized([=, count = n_pairs_] {
        for (size_t h = 0; h < n_heads; ++h) {
            float *head = row + h * heads.head_k + offset;
            if (heads.pairing == Pairing::adjacent || heads.pairing == Pairing::adjacent_last) {
                turn_neighbours(head, cosines, sines, count, sign);
            } else if (heads.pairing != Pairing::none) {
                turn_halves(head, head + count, cosines, sines, count, sign);
            }
        }
    });
}

void Rope::undo(const Slice &slice, size_t first, size_t count, Rows<float> rows) const {
    for (size_t t = 0; t < count; ++t) {
        turn(slice, slice.n_heads, first + t, rows[t], -1);
    }
}

void Rope::apply(const Slice &slice, size_t first, size_t count, Rows<float> rows) const {
    for (size_t t = 0; t < count; ++t) {
        turn(slice, slice.n_heads, first + t, rows[t], 1);
    }
}

void detect_pairing(Geometry &geometry, const state::Kv &kv, size_t first, size_t last, Pool &pool) {
    constexpr size_t kMostTokens = 128;
    const size_t count = std::min(last - first, kMostTokens);
    first = last - count;
    const Rope rope(geometry.frequencies, first, count, pool);
    pool.each(geometry.layers.size(), [&](size_t layer) {
        Slice slice = geometry.whole(layer);
        const Pairing final = 2 * geometry.frequencies.size() < slice.head_k ? Pairing::halves_last : Pairing::halves;
        std::vector<float> values(count * slice.width());
        const Rows<float> rows{values.data(), slice.width()};
        double best = 0;
        for (int choice = 0; choice <= static_cast<int>(final); ++choice) {
            slice.pairing = static_cast<Pairing>(choice);
            read_values(kv, slice, first, count, rows);
            rope.undo(slice, first, count, rows);
            std::vector<float> sums(slice.width_k());
            for (size_t t = 0; t < count; ++t) {
                for (size_t c = 0; c < sums.size(); ++c) {
                    sums[c] += std::isfinite(rows[t][c]) ? rows[t][c] : 0;
                }
            }
            double energy = 0;
            for (const double sum : sums) {
                energy += sum * sum;
            }
            if (energy > best) {
                best = energy;
                geometry.layers[layer].pairing = slice.pairing;
            }
        }
    });
}

void move_positions(const Geometry &geometry, const state::Kv &from, size_t from_first, const state::Kv &to,
                    size_t to_first, size_t count, Pool &pool) {
    constexpr size_t kRows = 64;
    const Rope before(geometry.frequencies, from_first, count, pool),
        after(geometry.frequencies, to_first, count, pool);
    pool.each(geometry.layers.size(), [&](size_t layer) {
        const Slice slice = geometry.whole(layer);
        std::vector<float> values(kRows * slice.width());
        const Rows<float> rows{values.data(), slice.width()};
        for (size_t at = 0; at < count; at += kRows) {
            const size_t n_rows = std::min(kRows, count - at);
            read_values(from, slice, from_first + at, n_rows, rows);
            before.undo(slice, from_first + at, n_rows, rows);
            after.apply(slice, to_first + at, n_rows, rows);
            write_values(to, slice, to_first + at, n_rows, rows);
        }
    });
}

} // namespace kvseq::codec
