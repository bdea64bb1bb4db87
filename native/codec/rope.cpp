#include "codec/rope.h"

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

void Rope::turn(Pairing pairing, size_t position, float *heads, size_t n_heads, size_t head_size, float sign) const {
    const float *cosines = table_.data() + 2 * (position - first_) * n_pairs_, *sines = cosines + n_pairs_;
    vectorized([=, count = n_pairs_] {
        for (size_t h = 0; h < n_heads; ++h) {
            float *head = heads + h * head_size;
            if (pairing == Pairing::adjacent) {
                turn_neighbours(head, cosines, sines, count, sign);
            } else if (pairing == Pairing::halves) {
                turn_halves(head, head + count, cosines, sines, count, sign);
            }
        }
    });
}

void Rope::undo(Pairing pairing, const Slice &slice, size_t first, size_t count, Rows<float> rows) const {
    for (size_t t = 0; t < count; ++t) {
        turn(pairing, first + t, rows[t], slice.n_heads, slice.head_k, -1);
    }
}

void Rope::apply(Pairing pairing, const Slice &slice, size_t first, size_t count, Rows<float> rows) const {
    for (size_t t = 0; t < count; ++t) {
        turn(pairing, first + t, rows[t], slice.n_heads, slice.head_k, 1);
    }
}

void detect_pairing(Geometry &geometry, const state::Kv &kv, size_t first, size_t last, Pool &pool) {
    constexpr size_t kMostTokens = 128;
    const size_t count = std::min(last - first, kMostTokens);
    first = last - count;
    const Rope rope(geometry.frequencies, first, count, pool);
    geometry.pairing.assign(geometry.n_layers, Pairing::none);
    pool.each(geometry.n_layers, [&](size_t layer) {
        const Slice slice{static_cast<uint32_t>(layer), 0, geometry.n_heads, geometry.head_k, geometry.head_v};
        std::vector<float> values(count * slice.width());
        const Rows<float> rows{values.data(), slice.width()};
        double best = 0;
        for (const Pairing pairing : {Pairing::none, Pairing::adjacent, Pairing::halves}) {
            read_values(kv, slice, first, count, rows);
            rope.undo(pairing, slice, first, count, rows);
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
                geometry.pairing[layer] = pairing;
            }
        }
    });
}

} // namespace kvseq::codec
