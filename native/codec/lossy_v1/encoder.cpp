#include "codec/lossy_v1/encoder.h"

#include "base/cpu.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

namespace kvseq::codec {
namespace {

// A row is kept exactly if a value is this many steps from the mean, where 16-bit arithmetic gives out,
constexpr float kFarthestSteps = 2000;
// or if its error comes to this many squared steps a value. Quantizing alone gives about a fifteenth.
constexpr float kWorstError = 1;
constexpr size_t kLeastRowsToSort = 32;
constexpr float kThreshold = 0.52F;
// A twin's row is taken as it is if its error is within this many times a coded row's. At 1, a delta would
// cost two fifths of a first copy, not a quarter, and still be less faithful than one.
constexpr float kTwinError = 1.5F;

bool all_within(const float *values, size_t count, float limit) {
    float largest = 0;
    vectorized([&] { largest = kernels::largest_magnitude(values, count); });
    return largest <= limit;
}

// Adds in an order that does not depend on the vector width.
template <class Term> float sum_of(size_t count, const Term &term) {
    std::array<float, rans::kGroup> sums{};
    for (size_t c = 0; c < count; c += rans::kGroup) {
#pragma GCC unroll 1
        for (size_t i = 0; i < rans::kGroup; ++i) {
            sums[i] += term(c + i);
        }
    }
    float sum = 0;
    for (const float part : sums) {
        sum += part;
    }
    return sum;
}

inline int32_t round_from(float threshold, float value) {
    const auto size =
        static_cast<int32_t>(std::min(std::abs(value) + (1 - threshold), float{entropy::kLargestResidual}));
    return value < 0 ? -size : size;
}

// One row's columns, as the quantizer walks them.
struct Lane {
    const float *__restrict wanted, *__restrict steps, *__restrict inverses;
    float *__restrict values; // the prediction, which becomes the reconstruction
    float *__restrict debts;  // of the row's token
    float *__restrict idle;   // how often each column has lately been zero
    int16_t *__restrict out;
};

// Attention spreads over the positions that hold one token, so the error they have in common adds up
// and the rest averages out. Each position therefore repays part of its token's accumulated error, in
// steps. For the same reason the dead zone is narrow, but in columns where anything but zero costs many bits.
void quantize_row(size_t count, float threshold, const Lane lane) {
    constexpr float kRepaid = 0.15F, kRemembered = 0.9F, kIdleWidening = 0.13F, kIdleRate = 1.0F / 48;
    const bool is_twin = threshold > kThreshold; // whose debts were repaid when it was coded
    const float repaid = is_twin ? 0 : kRepaid, widening = is_twin ? 0 : kIdleWidening;
    for (size_t c = 0; c < count; ++c) {
        const float error = (lane.wanted[c] - lane.values[c]) * lane.inverses[c], idle = lane.idle[c] * lane.idle[c];
        const int32_t integer = round_from(threshold + widening * idle * idle, error + repaid * lane.debts[c]);
        lane.debts[c] =
            kRemembered * lane.debts[c] + std::max(-1.0F, std::min(error - static_cast<float>(integer), 1.0F));
        lane.idle[c] += ((integer == 0 ? 1.0F : 0.0F) - lane.idle[c]) * kIdleRate;
        lane.values[c] += static_cast<float>(integer) * lane.steps[c];
        lane.out[c] = static_cast<int16_t>(integer);
    }
}

} // namespace

RunEncoder::RunEncoder(const Geometry &geometry, size_t summary_width, const state::Kv &kv, const Tokens &tokens,
                       std::vector<ChunkRange> spans, size_t first_new, size_t n_exact, Pool &pool)
    : Run(geometry, summary_width, kv, tokens, std::move(spans), first_new, pool),
      targets_((n_rows_ - wanted_row_) * geometry.widest()),
      predictions_((n_rows_ - wanted_row_) * std::max(summary_width, geometry.widest())),
      integers_((n_rows_ - wanted_row_) * geometry.widest()), is_kept_(n_rows_), is_exact_(n_rows_),
      thresholds_(n_rows_, kThreshold) {
    for (size_t row = 0; row < n_rows_ && begin_ + row < n_exact; ++row) {
        is_kept_[row] = 1;
    }
}

void RunEncoder::keep_exactly(const Bytes &flags) {
    for (size_t i = 0; i < flags.size(); ++i) {
        is_kept_.at(wanted_row_ + i) |= flags[i];
    }
}

void RunEncoder::choose_blends(const Tile &tile, Rows<const float> expected) {
    const Rows<float> target = targets(tile.row), predicted = predictions(tile.row);
    for (size_t t = 0, row = tile.index * kTileTokens; t < tile.count; ++t, ++row) {
        const auto offered = [&](size_t c) { return expected[t][c] - predicted[t][c]; };
        const float share = sum_of(width_, [&](size_t c) { return offered(c) * (target[t][c] - predicted[t][c]); }) /
                            sum_of(width_, [&](size_t c) { return offered(c) * offered(c); });
        const long code = share > 0 ? std::lround(15 * std::min(share, 1.0F)) : 0;
        sections_[tile.span].blends[row / 2] |= static_cast<uint8_t>(code << 4 * (row % 2));
    }
}

// A twin is off by its own rounding already, so the least change would tip many values over to the next
// step, for no real gain, and each of those would change the next stage. A row gets a wide dead zone
// unless that adds much to its error.
void RunEncoder::choose_thresholds(const Tile &tile) {
    const std::vector<float> steps = steps_of(tile.span);
    std::vector<float> errors(width_), twin(width_);
    for (size_t row = tile.row; row < tile.row + tile.count; ++row) {
        thresholds_[row] = kThreshold;
        if (twins_.empty() || !twins_[row]) {
            continue;
        }
        const float factor = spans_[tile.span].step_factor(row - first_row(tile.span));
        kernels::f16_to_f32(history()[row], errors.data(), width_);
        kernels::f16_to_f32(twins_[row], twin.data(), width_);
        for (size_t c = 0; c < width_; ++c) {
            errors[c] = (errors[c] - twin[c]) / (steps[c] * factor);
        }
        const auto error_at = [&](float threshold) {
            return sum_of(width_, [&](size_t c) {
                const float left = errors[c] - static_cast<float>(round_from(threshold, errors[c]));
                return left * left;
            });
        };
        const float allowed = kTwinError * error_at(kThreshold);
        for (const float threshold : {0.65F, 0.75F, 0.9F}) {
            thresholds_[row] = error_at(threshold) <= allowed ? threshold : thresholds_[row];
        }
    }
}

void RunEncoder::find_exact_rows(const Tile &tile) {
    const float limit = weighing_ ? kFarthestSteps * spans_[tile.span].step : 65504;
    for (size_t row = tile.row; row < tile.row + tile.count; ++row) {
        is_exact_[row] = is_kept_[row] || !all_within(targets(row).data, width_, limit);
        if (is_exact_[row]) {
            std::copy_n(predictions(row).data, width_, targets(row).data);
        }
    }
}

void RunEncoder::analyse(const Band &band, const kernels::WeightsI8 &to_axes) {
    const bool weighing = weighing_.has_value();
    const Rows<float> target = targets(band.row), predicted = predictions(band.row),
                      work = weighing ? scratch(0) : target;
    read_weighed(kv_, band, target);
    predict(band, predicted);
    if (expected_) {
        read_weighed(*expected_, band, scratch(2));
    }
    for (const Tile &tile : band.tiles) {
        if (expected_) {
            choose_blends(tile, scratch(2).at(tile.row - band.row));
            blend(tile, scratch(2).at(tile.row - band.row), predictions(tile.row));
        }
        find_exact_rows(tile);
    }

    if (weighing) {
        FixedRows &fixed = fixed_scratch();
        for (size_t t = 0; t < band.count; ++t) {
            vectorized([to = work[t], from = target[t], less = predicted[t], width = width_] {
                for (size_t c = 0; c < width; ++c) {
                    to[c] = from[c] - less[c];
                }
            });
            fixed.set(t, work[t], width_);
        }
        kernels::multiply({fixed.rows(), fixed.units.data(), band.count, width_, to_axes,
                           model_->floats(StageModel::axis_scale), work});
    }
    for (size_t t = 0; t < band.count; ++t) {
        kernels::f32_to_f16(work[t], history()[band.row + t], width_);
    }
}

// Without a profile, a head's step follows its typical size, as the steps of llama.cpp's own types do.
void RunEncoder::choose_steps(size_t span) {
    // In the first layer, an error repeats wherever its token does, and precision is paid for only once.
    const float fraction = spans_[span].step / (slice_.layer == 0 ? 4.0F : 1.0F);
    for (size_t part = 0; part < slice_.n_parts(); ++part) {
        const size_t size = slice_.part_size(part);
        uint64_t sum = 0, count = 0; // a float's bits are nearly its logarithm, so this is a geometric mean
        vectorized([&] {
            for (size_t row = first_row(span); row < first_row(span) + spans_[span].count; ++row) {
                const float *head = targets(row).data + slice_.part_offset(part);
                const float energy = sum_of(size, [&](size_t c) { return head[c] * head[c]; });
                sum += load<uint32_t>(&energy);
                count += energy > 0;
            }
        });
        const auto typical = static_cast<uint32_t>(count ? sum / count : 0);
        sections_[span].head_steps.push_back(
            code_of(fraction * std::sqrt(load<float>(&typical) / static_cast<float>(size))));
    }
}

void RunEncoder::quantize_columns(size_t column, size_t count, SequenceWalker &walker) {
    follow(first_wanted_, column, count, walker);
    std::vector<float> values(count), wanted(count), steps(count), inverses(count), debts(links_.n_slots * count),
        idle(count, 0.7F);
    for (size_t span = first_wanted_; span < spans_.size(); ++span) {
        const std::vector<float> usual = steps_of(span);
        float factor = 0;
        for (size_t row = first_row(span); row < first_row(span) + spans_[span].count; ++row) {
            if (const float own = spans_[span].step_factor(row - first_row(span)); std::exchange(factor, own) != own) {
                std::transform(&usual[column], &usual[column] + count, steps.begin(),
                               [&](float step) { return step * own; });
                std::transform(steps.begin(), steps.end(), inverses.begin(), [](float step) { return 1 / step; });
            }
            predict_row(span, row, column, count, walker, values.data());
            kernels::f16_to_f32(history()[row] + column, wanted.data(), count);
            int16_t *out = integers(row) + column;
            if (is_exact_[row]) {
                std::fill_n(out, count, 0);
            } else {
                float *debt = &debts[links_.rows[row].slot * count];
                vectorized([&] {
                    quantize_row(count, thresholds_[row],
                                 {wanted.data(), steps.data(), inverses.data(), values.data(), debt, idle.data(), out});
                });
            }
            walker.push(row, values.data());
        }
    }
}

void RunEncoder::settle(const Tile &tile) {
    const Rows<float> target = targets(tile.row), values = predictions(tile.row);
    std::vector<float> inverses = steps_of(tile.span), total(width_);
    vectorized([&, width = width_] {
        float *inverse = inverses.data(), *sum = total.data(), *error = scratch(1).data;
        for (size_t c = 0; c < width; ++c) {
            inverse[c] = 1 / inverse[c];
        }
        float n_coded = 0;
        for (size_t t = 0; t < tile.count; ++t) {
            for (size_t c = 0; c < width; ++c) {
                error[c] = (target[t][c] - values[t][c]) * inverse[c];
            }
            if (!(sum_of(width, [&](size_t c) { return error[c] * error[c]; }) <=
                  kWorstError * static_cast<float>(width))) {
                is_exact_[tile.row + t] = 1;
            }
            if (!is_exact_[tile.row + t]) {
                std::transform(sum, sum + width, error, sum, std::plus<>());
                n_coded += 1;
            }
        }
        // The fewer the tokens, the more of their mean is chance, and not worth its bits.
        const float least = 0.3F * std::sqrt(n_coded), scale = 1 / (kMeanStep * std::max(n_coded, 1.0F));
        int16_t *mean = &sections_[tile.span].tile_means[tile.index * width];
        for (size_t c = 0; c < width; ++c) {
            mean[c] = static_cast<int16_t>(std::abs(sum[c]) > least ? round_from(0.5F, sum[c] * scale) : 0);
        }
    });
    add_mean_and_summarize(tile, values);
}

void RunEncoder::quantize(size_t stage, const StageModel *model, const std::vector<View> &earlier) {
    begin_stage(stage, model);
    std::vector<int8_t> transposed;
    pool_.each(2 + first_wanted_, [&](size_t task) {
        if (task >= 2) {
            read_span(task - 2, earlier[task - 2]);
        } else if (model && task == 0) {
            weighing_.emplace(*model, slice_);
        } else if (model) {
            transposed = model->axis_weights(slice_).transposed();
        }
    });
    for (size_t span = first_wanted_; span < spans_.size(); ++span) {
        sections_[span] = {};
        sections_[span].width = width_;
        sections_[span].tile_means.resize(count_of(spans_[span].count, kTileTokens) * width_);
        sections_[span].blends.resize(expected_ ? count_of(spans_[span].count, 2) : 0);
    }
    const kernels::WeightsI8 to_axes{transposed.data(), width_, width_, model ? model->device : nullptr};
    pool_.each(bands_.size(), [&](size_t i) { analyse(bands_[i], to_axes); });
    if (!model) {
        pool_.each(spans_.size() - first_wanted_, [&](size_t i) { choose_steps(first_wanted_ + i); });
    }
    pool_.each(twins_.empty() ? 0 : tiles_.size(), [&](size_t i) { choose_thresholds(tiles_[i]); });
    each_share(width_,
               [&](size_t column, size_t count, SequenceWalker &walker) { quantize_columns(column, count, walker); });
    pool_.each(bands_.size(), [&](size_t i) {
        add_residuals(bands_[i], predictions(bands_[i].row));
        for (const Tile &tile : bands_[i].tiles) {
            settle(tile);
        }
    });
}

std::vector<Bytes> RunEncoder::write_sections() {
    std::vector<Bytes> coded(spans_.size() - first_wanted_);
    pool_.each(coded.size(), [&](size_t i) {
        const size_t span = first_wanted_ + i, row_bytes = exact_size(kv_, slice_);
        const ChunkRange &at = spans_[span];
        Section section = sections_[span];
        for (uint32_t row = 0; row < at.count; ++row) {
            if (is_exact_[first_row(span) + row]) {
                section.exact_rows.push_back(row);
                section.exact.resize(section.exact.size() + row_bytes);
                read_exact(kv_, slice_, at.begin + row, &section.exact[section.exact.size() - row_bytes]);
            }
        }
        // A profile's axes are in order of scale already.
        const Bytes residuals = entropy::encode_residuals(integers(first_row(span)), {at.count, width_},
                                                          !model_ && at.count >= kLeastRowsToSort);
        section.residuals = residuals;
        coded[i] = section.write();
    });
    return coded;
}

} // namespace kvseq::codec
