#include "codec/lossy_v1/decoder.h"

#include "base/cpu.h"
#include "kernels/device.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

// The taps without a profile. Each set adds up to 64, so that a channel's mean carries through. In the
// first layer, K and V depend on the token alone.
using Taps = std::array<std::array<int8_t, kTaps>, kMatchKinds>;
constexpr Taps kFirstLayerTaps{{{0, 64, 0, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}, {0, 0, 64, 0}}};
constexpr Taps kLaterTaps{{{18, 46, 0, 0}, {12, 10, 10, 32}, {8, 4, 28, 24}, {6, 0, 42, 16}, {4, 0, 50, 10}}};

bool is_zero(Rows<uint16_t> rows, size_t count, size_t column) {
    uint16_t any = 0;
    for (size_t t = 0; t < count; ++t) {
        for (size_t i = 0; i < rans::kGroup; ++i) {
            any |= rows[t][column + i];
        }
    }
    return (any & 0x7fff) == 0;
}

} // namespace

Run::Run(const Geometry &geometry, size_t summary_width, const state::Kv &kv, const Tokens &tokens,
         std::vector<ChunkRange> spans, size_t first_wanted, Pool &pool)
    : geometry_(geometry), kv_(kv), pool_(pool), spans_(std::move(spans)), first_wanted_(first_wanted),
      begin_(spans_.front().begin), n_rows_(spans_.back().begin + spans_.back().used - begin_),
      wanted_row_(first_wanted < spans_.size() ? first_row(first_wanted) : n_rows_),
      links_(tokens, begin_, begin_ + n_rows_),
      rope_(geometry.frequencies, begin_ + wanted_row_, n_rows_ - wanted_row_, pool),
      summary_{Buffer<uint8_t>((n_rows_ - wanted_row_) * summary_width), std::vector<float>(n_rows_ - wanted_row_),
               summary_width},
      sections_(spans_.size()), history_(n_rows_ * geometry.widest()), slots_(links_.n_slots * geometry.widest()) {
    for (size_t span = first_wanted; span < spans_.size(); ++span) {
        for (size_t at = 0; at < spans_[span].used; at += kTileTokens) {
            tiles_.push_back(
                {span, at / kTileTokens, first_row(span) + at, std::min<size_t>(kTileTokens, spans_[span].used - at)});
        }
    }
}

void Run::use_side_information(const SideInformation &side_information, const Geometry &draft) {
    if (side_information.kind == SideInformation::Kind::expected) {
        expected_ = &side_information.kv;
        return;
    }
    draft_ = &side_information.kv;
    draft_geometry_ = &draft;
    draft_rope_.emplace(draft.frequencies, begin_, n_rows_, pool_);
}

void Run::group_tiles(size_t most_rows) {
    if (std::exchange(band_rows_, most_rows) == most_rows) {
        return;
    }
    bands_.clear();
    for (const Tile &tile : tiles_) {
        if (bands_.empty() || bands_.back().count + tile.count > most_rows) {
            bands_.push_back({tile.row, 0, {}});
        }
        bands_.back().count += tile.count;
        bands_.back().tiles.push_back(tile);
    }
}

void Run::begin_stage(size_t stage, const StageModel *model) {
    group_tiles(model && model->device && model->device->is_usable() ? kernels::kDeviceRows : kTileTokens);
    stage_ = stage;
    weighing_.reset();
    slice_ = geometry_.slice(stage);
    width_ = slice_.width();
    model_ = model;
    taps_.resize(kMatchKinds * kTaps * width_);
    const Taps &fixed = slice_.layer == 0 ? kFirstLayerTaps : kLaterTaps;
    for (size_t row = 0; row < kMatchKinds * kTaps; ++row) {
        for (size_t at = row * width_; at < (row + 1) * width_; ++at) {
            taps_[at] = kTapUnit * static_cast<float>(model ? model->bytes(StageModel::taps)[at]
                                                            : fixed[row / kTaps][row % kTaps]);
        }
    }
}

size_t Run::read_span(size_t span, View coded) {
    const ChunkRange &at = spans_[span];
    const Section &section = sections_[span] = Section::read(coded, at.count);
    require_sound(section.width == width_ && section.head_steps.size() == (model_ ? 0 : slice_.n_parts()) &&
                      section.blends.empty() == !expected_ &&
                      section.exact.size() == section.exact_rows.size() * exact_size(kv_, slice_),
                  "a chunk is of another shape");
    auto *integers = reinterpret_cast<int16_t *>(history()[first_row(span)]);
    if (at.used == at.count) {
        return entropy::decode_residuals(section.residuals, {at.count, width_}, integers);
    }
    std::vector<int16_t> all(at.count * width_);
    const size_t live = entropy::decode_residuals(section.residuals, {at.count, width_}, all.data());
    std::copy_n(all.begin(), at.used * width_, integers);
    return live;
}

std::vector<float> Run::steps_of(size_t span) const {
    std::vector<float> steps(width_, spans_[span].step);
    const Bytes &codes = sections_[span].head_steps;
    for (size_t part = 0; part < codes.size(); ++part) {
        std::fill_n(&steps[slice_.part_offset(part)], slice_.part_size(part), step_of(codes[part]));
    }
    return steps;
}

void Run::each_share(size_t width, const std::function<void(size_t, size_t, SequenceWalker &)> &walk) {
    constexpr size_t kLeast = 64; // whole cache lines, and enough to hide the cost of a row's calls
    const size_t share = round_up(std::max(count_of(width, pool_.size()), kLeast), kLeast / 2);
    pool_.each(count_of(width, share), [&](size_t i) {
        const size_t column = i * share, count = std::min(share, width - column);
        SequenceWalker walker(links_, history().at(0, column), {&slots_[column * links_.n_slots], count}, count);
        walk(column, count, walker);
    });
}

void Run::predict_row(size_t span, size_t row, size_t column, size_t count, SequenceWalker &walker, float *out) const {
    if (!twins_.empty() && twins_[row]) {
        kernels::f16_to_f32(twins_[row] + column, out, count);
        return;
    }
    walker.predict(row, taps().at(0, column), out);
    if (expected_) { // the more the expected KV explains, the less is left to predict
        const float rest = 1 - sections_[span].blend(row - first_row(span));
        std::transform(out, out + count, out, [rest](float value) { return value * rest; });
    }
}

void Run::follow(size_t n_spans, size_t column, size_t count, SequenceWalker &walker) const {
    std::vector<float> values(count);
    for (size_t span = 0; span < n_spans; ++span) {
        const std::vector<float> steps = steps_of(span);
        for (size_t row = first_row(span); row < first_row(span) + spans_[span].used; ++row) {
            predict_row(span, row, column, count, walker, values.data());
            const float factor = spans_[span].step_factor(row - first_row(span));
            vectorized([count, factor, to = values.data(), step = &steps[column], integer = history()[row] + column] {
                for (size_t c = 0; c < count; ++c) {
                    to[c] += static_cast<float>(static_cast<int16_t>(integer[c])) * (step[c] * factor);
                }
            });
            walker.push(row, values.data());
        }
    }
}

Rows<float> Run::scratch(size_t which) const {
    thread_local std::array<std::vector<float>, 3> buffers;
    buffers[which].resize(std::max(buffers[which].size(), band_rows_ * tile_stride()));
    return {buffers[which].data(), tile_stride()};
}

FixedRows &Run::fixed_scratch() const {
    thread_local FixedRows fixed;
    fixed.values.resize(band_rows_ * width_);
    fixed.units.resize(band_rows_);
    fixed.stride = width_;
    return fixed;
}

void Run::predict(const Band &band, Rows<float> out) const {
    const kernels::WeightsI7 mix = model_ ? model_->mix_weights() : kernels::WeightsI7();
    const size_t at = band.row - wanted_row_;
    if (mix.outputs) {
        kernels::multiply_i7(summary_.rows().at(at), &summary_.units[at], band.count, mix,
                             model_->floats(StageModel::mix_scale), out);
    }
    for (size_t t = 0; mix.outputs == 0 && t < band.count; ++t) {
        std::fill_n(out[t], width_, 0.0F);
    }
    if (draft_) {
        const Slice slice = draft_slice(geometry_, *draft_geometry_, stage_);
        Bytes rounded(band.count * slice.width());
        std::vector<float> units(band.count);
        quantize_draft_rows(*draft_, slice, *draft_rope_, *model_, begin_ + band.row, band.count,
                            {rounded.data(), slice.width()}, units.data());
        const Rows<float> more = scratch(1);
        kernels::multiply_i7({rounded.data(), slice.width()}, units.data(), band.count,
                             {model_->bytes(StageModel::draft_mix), slice.width(), width_},
                             model_->floats(StageModel::draft_scale), more);
        for (size_t t = 0; t < band.count; ++t) {
            std::transform(out[t], out[t] + width_, more[t], out[t], std::plus<>());
        }
    }
}

void Run::read_weighed(const state::Kv &kv, const Band &band, Rows<float> out) const {
    const Rows<float> work = weighing_ ? scratch(0) : out;
    read_values(kv, slice_, begin_ + band.row, band.count, work);
    rope_.undo(slice_, begin_ + band.row, band.count, work);
    if (weighing_) {
        weighing_->apply(work, band.count, out);
    }
}

void Run::blend(const Tile &tile, Rows<const float> expected, Rows<float> out) const {
    for (size_t t = 0; t < tile.count; ++t) {
        const float share = sections_[tile.span].blend(tile.index * kTileTokens + t);
        for (size_t c = 0; share > 0 && c < width_; ++c) {
            out[t][c] += share * (expected[t][c] - out[t][c]);
        }
    }
}

void Run::add_residuals(const Band &band, Rows<float> out) const {
    const Rows<uint16_t> residuals = history().at(band.row);
    if (!model_) {
        for (size_t t = 0; t < band.count; ++t) {
            kernels::f16_to_f32(residuals[t], out[t], width_); // nothing else is predicted
        }
        return;
    }
    size_t live = width_; // the last axes are often all zero, and then cost no arithmetic
    while (live > 0 && is_zero(residuals, band.count, live - rans::kGroup)) {
        live -= rans::kGroup;
    }
    FixedRows &fixed = fixed_scratch();
    float *row = scratch(1).data;
    for (size_t t = 0; t < band.count; ++t) {
        kernels::f16_to_f32(residuals[t], row, live);
        vectorized([=, scale = model_->floats(StageModel::axis_scale)] {
            for (size_t c = 0; c < live; ++c) {
                row[c] *= scale[c];
            }
        });
        fixed.set(t, row, live);
    }
    kernels::multiply(
        {fixed.rows(), fixed.units.data(), band.count, live, model_->axis_weights(slice_), nullptr, out, true});
}

void Run::add_mean_and_summarize(const Tile &tile, Rows<float> out) {
    std::vector<float> mean = steps_of(tile.span);
    const int16_t *coded = &sections_[tile.span].tile_means[tile.index * width_];
    vectorized([&, width = width_] {
        for (size_t c = 0; c < width; ++c) {
            mean[c] *= kMeanStep * static_cast<float>(coded[c]);
        }
        for (size_t t = 0; t < tile.count; ++t) {
            for (size_t c = 0; c < width; ++c) {
                out[t][c] += mean[c];
            }
        }
    });
    for (size_t t = 0, at = tile.row - wanted_row_; model_ && t < tile.count; ++t, ++at) {
        summary_.units[at] =
            kernels::quantize_row_i7(out[t], summary_.rows()[at], std::max(width_, model_->mix_weights().outputs));
    }
}

void Run::unweigh(const Band &band, Rows<float> values) const {
    FixedRows &fixed = fixed_scratch();
    for (size_t t = 0; t < band.count; ++t) {
        fixed.set(t, values[t], width_);
        std::copy_n(model_->floats(StageModel::mean), width_, values[t]);
    }
    for (size_t part = 0; part < slice_.n_parts(); ++part) {
        const size_t offset = slice_.part_offset(part);
        kernels::multiply({fixed.rows().at(0, offset), fixed.units.data(), band.count, slice_.part_size(part),
                           model_->basis_weights(slice_, part), model_->floats(StageModel::basis_scale) + offset,
                           values.at(0, offset), true});
    }
}

void Run::write_tile(const Tile &tile, Rows<float> values) const {
    const size_t position = begin_ + tile.row;
    rope_.apply(slice_, position, tile.count, values);
    write_values(kv_, slice_, position, tile.count, values);

    const Section &section = sections_[tile.span];
    for (size_t i = 0; i < section.exact_rows.size(); ++i) {
        const size_t exact = spans_[tile.span].begin + section.exact_rows[i];
        if (exact >= position && exact < position + tile.count) {
            write_exact(kv_, slice_, exact, &section.exact[i * exact_size(kv_, slice_)]);
        }
    }
}

void Run::decode(size_t stage, const StageModel *model, const std::vector<View> &coded) {
    begin_stage(stage, model);
    std::vector<size_t> live(spans_.size());
    pool_.each(spans_.size(), [&](size_t span) { live[span] = read_span(span, coded[span]); });
    const size_t n_live = twins_.empty() ? *std::max_element(live.begin(), live.end()) : width_;
    each_share(n_live, [&](size_t column, size_t count, SequenceWalker &walker) {
        follow(spans_.size(), column, count, walker);
    });
    if (expected_) {
        weighing_.emplace(*model, slice_);
    }
    pool_.each(bands_.size(), [&](size_t i) {
        const Band &band = bands_[i];
        const Rows<float> values = scratch(0);
        if (expected_) {
            read_weighed(*expected_, band, scratch(2));
        }
        predict(band, values);
        for (const Tile &tile : band.tiles) {
            if (expected_) {
                blend(tile, scratch(2).at(tile.row - band.row), values.at(tile.row - band.row));
            }
        }
        add_residuals(band, values);
        for (const Tile &tile : band.tiles) {
            add_mean_and_summarize(tile, values.at(tile.row - band.row));
        }
        if (model) {
            unweigh(band, values);
        }
        for (const Tile &tile : band.tiles) {
            write_tile(tile, values.at(tile.row - band.row));
        }
    });
}

} // namespace kvseq::codec
