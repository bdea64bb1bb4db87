#include "codec/lossy/reconstructor.h"

#include "base/cpu.h"
#include "codec/common/values.h"
#include "kernels/device.h"
#include "kernels/gemm_i7.h"

#include <algorithm>
#include <array>

namespace kvseq::codec::lossy {
namespace {

// Whether the rans::kGroupSize columns from `column` on are zero in every row.
bool is_zero_group(Rows<const uint16_t> f16_rows, size_t n_rows, size_t column) {
    constexpr uint16_t kAllButSign = 0x7fff;
    uint16_t bits = 0;
    for (size_t row = 0; row < n_rows; ++row) {
        for (size_t i = 0; i < rans::kGroupSize; ++i) {
            bits |= f16_rows[row][column + i];
        }
    }
    return (bits & kAllButSign) == 0;
}

// The last axes are often zero in every row, and then they need cost no arithmetic.
size_t count_live_columns(Rows<const uint16_t> f16_rows, size_t n_rows, size_t width) {
    size_t n_live = width;
    while (n_live > 0 && is_zero_group(f16_rows, n_rows, n_live - rans::kGroupSize)) {
        n_live -= rans::kGroupSize;
    }
    return n_live;
}

} // namespace

kernels::Product RowsI16::added_to(Rows<float> out, size_t n_rows, const kernels::WeightsI8 &weights) {
    kernels::Product product;
    product.in = rows();
    product.units = units.data();
    product.rows = n_rows;
    product.depth = weights.inputs;
    product.weights = weights;
    product.out = out;
    product.accumulate = true;
    return product;
}

Reconstructor::Reconstructor(Method method, const Geometry &geometry, size_t summary_width, const state::Kv &kv,
                             const Tokens &tokens, RowLayout layout, Pool &pool)
    : method_(method), geometry_(geometry), kv_(kv), pool_(pool), layout_(std::move(layout)),
      matches_(tokens, layout_.position_of(0), layout_.position_of(layout_.n_rows)),
      rope_(geometry.frequencies, layout_.position_of(layout_.n_context_rows), layout_.n_output_rows(), pool),
      history_(layout_.n_rows * geometry.max_stage_width()),
      token_means_(matches_.n_token_indices * geometry.max_stage_width()), sections_(layout_.chunks.size()) {
    summary_.values = Buffer<uint8_t>(layout_.n_output_rows() * summary_width);
    summary_.units.resize(layout_.n_output_rows());
    summary_.stride = summary_width;
}

void Reconstructor::use_side_information(const SideInformation &side_information, const Geometry &draft_geometry) {
    switch (side_information.kind) {
    case SideInformation::Kind::expected:
        expected_kv_ = &side_information.kv;
        break;
    case SideInformation::Kind::draft:
        draft_kv_ = &side_information.kv;
        draft_geometry_ = &draft_geometry;
        draft_rope_.emplace(draft_geometry.frequencies, layout_.first_position, layout_.n_rows, pool_);
        break;
    }
}

void Reconstructor::begin_stage(size_t stage, const StageModel *model, ReferenceRows reference_rows) {
    stage_ = stage;
    slice_ = geometry_.slice(stage);
    width_ = slice_.width();
    model_ = model;
    reference_rows_ = std::move(reference_rows);
    transform_.reset();
    load_taps();

    // One tile fits a CPU's cache, whereas a device needs many to be kept busy. A device may drop out at any stage.
    const bool has_device = model && model->device && model->device->is_usable();
    const size_t max_batch_rows = has_device ? kernels::kDeviceRows : kTileTokens;
    if (max_batch_rows != max_batch_rows_) {
        max_batch_rows_ = max_batch_rows;
        batches_ = layout_.batches(max_batch_rows);
    }
}

void Reconstructor::load_taps() {
    taps_.resize(kMatchKinds * kTaps * width_);
    if (model_) {
        const int8_t *stored = model_->bytes(StageModel::taps);
        for (size_t i = 0; i < taps_.size(); ++i) {
            taps_[i] = kTapUnit * static_cast<float>(stored[i]);
        }
        return;
    }
    float *row = taps_.data();
    for (const auto &taps_of_kind : uncalibrated_taps(slice_.layer)) {
        for (const int8_t tap : taps_of_kind) {
            std::fill_n(row, width_, kTapUnit * static_cast<float>(tap));
            row += width_;
        }
    }
}

void Reconstructor::prepare_transform() {
    if (model_) {
        transform_.emplace(*model_, slice_);
    }
}

size_t Reconstructor::read_section(size_t chunk, View coded) {
    const ChunkRange &range = layout_.chunks[chunk];
    sections_[chunk] = Section::read(coded, method_, range.count);
    const Section &section = sections_[chunk];

    const size_t n_head_steps = model_ ? 0 : slice_.n_parts();
    const bool needs_blends = expected_kv_ != nullptr;
    require_chunk_shape(section.width == width_);
    require_chunk_shape(section.head_steps.size() == n_head_steps);
    require_chunk_shape(section.blends.empty() != needs_blends);
    require_chunk_shape(section.exact_bytes.size() == section.exact_rows.size() * exact_size(kv_, slice_));

    const entropy::Extent extent{range.count, width_};
    auto *integers = reinterpret_cast<int16_t *>(history()[layout_.first_row(chunk)]);
    if (range.used == range.count) {
        return entropy::decode_residuals(section.residuals, extent, integers);
    }
    // The sequence forks inside this chunk, and the rows past the fork must not spill into the next chunk's.
    std::vector<int16_t> all_rows(range.count * width_);
    const size_t n_live_columns = entropy::decode_residuals(section.residuals, extent, all_rows.data());
    std::copy_n(all_rows.begin(), range.used * width_, integers);
    return n_live_columns;
}

std::vector<float> Reconstructor::steps_of(size_t chunk) const {
    std::vector<float> steps(width_, layout_.chunks[chunk].step);
    const Bytes &head_steps = sections_[chunk].head_steps;
    for (size_t part = 0; part < head_steps.size(); ++part) {
        std::fill_n(&steps[slice_.part_offset(part)], slice_.part_size(part), decode_step(head_steps[part]));
    }
    return steps;
}

float Reconstructor::step_scale(size_t chunk, size_t row) const {
    if (method_ == Method::calibrated) {
        return row_step_scale(sections_[chunk].row_steps[row]);
    }
    return layout_.chunks[chunk].step_scale(row);
}

void Reconstructor::for_each_column_block(size_t begin, size_t end, const std::function<void(ColumnBlock &)> &body) {
    constexpr size_t kMinBlockWidth = 64;    // enough work to hide the cost of a row's calls
    constexpr size_t kCacheLineColumns = 32; // threads must not write to the same line of the history
    const size_t n_columns = end - begin;
    const size_t width_per_thread = ceil_div(n_columns, pool_.size());
    const size_t block_width = round_up(std::max(width_per_thread, kMinBlockWidth), kCacheLineColumns);

    pool_.each(ceil_div(n_columns, block_width), [&](size_t i) {
        const size_t first = begin + i * block_width;
        const size_t width = std::min(block_width, end - first);
        const Rows<float> token_means{&token_means_[first * matches_.n_token_indices], width};
        ColumnBlock block{first, width, SequencePredictor(matches_, history().at(0, first), token_means, width)};
        body(block);
    });
}

void Reconstructor::predict_residuals(size_t chunk, size_t row, ColumnBlock &block, float *out) const {
    const uint16_t *reference = reference_row(row);
    if (reference) {
        kernels::f16_to_f32(reference + block.first, out, block.width);
        return;
    }
    const Rows<const float> taps{taps_.data(), width_};
    block.predictor.predict(row, taps.at(0, block.first), out);
    if (expected_kv_) {
        // The more the expected KV explains, the less is left to predict.
        const float unexplained = 1 - sections_[chunk].blend(row - layout_.first_row(chunk));
        for (size_t c = 0; c < block.width; ++c) {
            out[c] *= unexplained;
        }
    }
}

void Reconstructor::reconstruct_residuals(size_t n_chunks, ColumnBlock &block) const {
    std::vector<float> row_buffer(block.width);
    float *residuals = row_buffer.data();
    for (size_t chunk = 0; chunk < n_chunks; ++chunk) {
        const ChunkRange &range = layout_.chunks[chunk];
        const std::vector<float> chunk_steps = steps_of(chunk);
        const float *steps = &chunk_steps[block.first];
        for (size_t i = 0; i < range.used; ++i) {
            const size_t row = layout_.first_row(chunk) + i;
            const float scale = step_scale(chunk, i);
            const uint16_t *integers = history()[row] + block.first;
            predict_residuals(chunk, row, block, residuals);
            vectorized([=, width = block.width] {
                for (size_t c = 0; c < width; ++c) {
                    residuals[c] += static_cast<float>(static_cast<int16_t>(integers[c])) * (steps[c] * scale);
                }
            });
            block.predictor.push(row, residuals);
        }
    }
}

// Returns a product that has the batch's summaries as its input, and nothing else yet.
kernels::ProductI7 Reconstructor::summary_product(const Batch &batch) const {
    const size_t first = batch.first_row - layout_.n_context_rows;
    kernels::ProductI7 product;
    product.in = summary_.rows().at(first);
    product.units = &summary_.units[first];
    product.rows = batch.n_rows;
    return product;
}

void Reconstructor::predict_values(const Batch &batch, Rows<float> values) const {
    const kernels::WeightsI7 mix = model_ ? model_->mix_weights() : kernels::WeightsI7();
    const size_t n_unpredicted = mix.outputs > 0 ? direct_width() : width_;
    for (size_t row = 0; row < batch.n_rows; ++row) {
        std::fill_n(values[row], n_unpredicted, 0.0F);
    }
    const Rows<float> joint = values.at(0, direct_width());
    if (mix.outputs > 0) {
        kernels::ProductI7 product = summary_product(batch);
        product.weights = mix;
        product.scales = model_->floats(StageModel::mix_scale);
        product.out = joint;
        kernels::multiply(product);
    }
    if (draft_kv_) {
        add_draft_prediction(batch, joint);
    }
}

void Reconstructor::add_draft_prediction(const Batch &batch, Rows<float> joint) const {
    const Slice heads = draft_slice(geometry_, *draft_geometry_, stage_);
    Bytes input_buffer(batch.n_rows * heads.width());
    const Rows<uint8_t> inputs{input_buffer.data(), heads.width()};
    std::vector<float> units(batch.n_rows);
    quantize_draft_rows(*draft_kv_, heads, *draft_rope_, *model_, layout_.position_of(batch.first_row), batch.n_rows,
                        inputs, units.data());

    kernels::ProductI7 product;
    product.in = inputs;
    product.units = units.data();
    product.rows = batch.n_rows;
    product.weights = {model_->bytes(StageModel::draft_mix), heads.width(), model_->joint_width()};
    product.scales = model_->floats(StageModel::draft_scale);
    product.out = joint;
    product.accumulate = true;
    kernels::multiply(product);
}

void Reconstructor::blend_expected(const Batch &batch, Rows<const float> expected, Rows<float> values) const {
    for (const Tile &tile : batch.tiles) {
        for (size_t i = 0; i < tile.n_rows; ++i) {
            const float share = sections_[tile.chunk].blend(tile.index * kTileTokens + i);
            if (share == 0) {
                continue; // so that a NaN in the expected KV does no harm
            }
            const size_t row = batch.offset_of(tile) + i;
            for (size_t c = 0; c < width_; ++c) {
                values[row][c] += share * (expected[row][c] - values[row][c]);
            }
        }
    }
}

void Reconstructor::add_joint_residuals(const Batch &batch, Rows<float> values) const {
    const Rows<const uint16_t> residuals = history().at(batch.first_row);
    const size_t n_live = count_live_columns(residuals, batch.n_rows, joint_width());
    const float *axis_scales = model_->floats(StageModel::axis_scale);
    float *scaled = scratch(Scratch::temporary).data;
    RowsI16 &rounded = scratch_i16();
    for (size_t row = 0; row < batch.n_rows; ++row) {
        kernels::f16_to_f32(residuals[row], scaled, n_live);
        vectorized([=] {
            for (size_t c = 0; c < n_live; ++c) {
                scaled[c] *= axis_scales[c];
            }
        });
        rounded.set(row, scaled, n_live);
    }

    kernels::Product product = rounded.added_to(values.at(0, direct_width()), batch.n_rows, model_->axis_weights());
    product.depth = n_live;
    kernels::multiply(product);
}

float Reconstructor::tile_mean_share(const Tile &tile, size_t row) const {
    return method_ == Method::calibrated ? step_scale(tile.chunk, tile.index * kTileTokens + row) : 1;
}

void Reconstructor::add_tile_means(const Batch &batch, ValueRange range, Rows<float> values) const {
    for (const Tile &tile : batch.tiles) {
        add_tile_mean(tile, range, values.at(batch.offset_of(tile)));
    }
}

void Reconstructor::add_tile_mean(const Tile &tile, ValueRange range, Rows<float> values) const {
    std::vector<float> steps = steps_of(tile.chunk);
    const int16_t *integers = &sections_[tile.chunk].tile_means[tile.index * width_] + range.first_in_x;
    float *mean = steps.data() + range.first_in_x; // each column's mean takes the place of its step
    vectorized([&, out = values.at(0, range.first_in_x), mean, integers, n_rows = tile.n_rows, width = range.width] {
        for (size_t c = 0; c < width; ++c) {
            mean[c] *= kTileMeanStep * static_cast<float>(integers[c]);
        }
        for (size_t row = 0; row < n_rows; ++row) {
            const float share = tile_mean_share(tile, row);
            for (size_t c = 0; c < width; ++c) {
                out[row][c] += mean[c] * share;
            }
        }
    });
}

void Reconstructor::write_summary(const Batch &batch, Rows<const float> values) {
    const size_t width = model_->summary_width();
    const bool is_scaled = model_->parts[StageModel::summary_scale].size > 0;
    const float *scales = model_->floats(StageModel::summary_scale);
    float *scaled = scratch(Scratch::temporary).data;
    const size_t first = batch.first_row - layout_.n_context_rows;
    for (size_t row = 0; row < batch.n_rows; ++row) {
        // predict_values() left the memory after each row's joint values.
        const float *summary = values[row] + direct_width();
        if (is_scaled) {
            vectorized([=] { std::transform(summary, summary + width, scales, scaled, std::multiplies<>()); });
            summary = scaled;
        }
        summary_.units[first + row] = kernels::quantize_row_i7(summary, summary_.rows()[first + row], width);
    }
}

void Reconstructor::add_direct_prediction(const Batch &batch, Rows<float> values) const {
    kernels::ProductI7 product = summary_product(batch);
    product.weights = model_->direct_weights();
    if (product.weights.outputs == 0) {
        return;
    }
    product.scales = model_->floats(StageModel::direct_scale);
    product.out = values;
    product.accumulate = true;

    std::vector<float> reduced_units;
    if (expected_kv_) {
        // The expected KV has taken its share of the prediction already.
        for (const Tile &tile : batch.tiles) {
            for (size_t i = 0; i < tile.n_rows; ++i) {
                const float unexplained = 1 - sections_[tile.chunk].blend(tile.index * kTileTokens + i);
                reduced_units.push_back(product.units[batch.offset_of(tile) + i] * unexplained);
            }
        }
        product.units = reduced_units.data();
    }
    kernels::multiply(product);
}

void Reconstructor::add_direct_residuals(const Batch &batch, Rows<float> values) const {
    const Rows<const uint16_t> history_rows = history().at(batch.first_row, joint_width());
    if (!model_) {
        // Nothing was predicted across stages.
        for (size_t row = 0; row < batch.n_rows; ++row) {
            kernels::f16_to_f32(history_rows[row], values[row], width_);
        }
        return;
    }
    float *residuals = scratch(Scratch::temporary).data;
    for (size_t row = 0; row < batch.n_rows; ++row) {
        kernels::f16_to_f32(history_rows[row], residuals, direct_width());
        vectorized([residuals, direct = values[row], width = direct_width()] {
            for (size_t c = 0; c < width; ++c) {
                direct[c] += residuals[c];
            }
        });
    }
}

void Reconstructor::read_transformed(const state::Kv &kv, const Batch &batch, Rows<float> out) const {
    const size_t position = layout_.position_of(batch.first_row);
    const Rows<float> vectors = model_ ? scratch(Scratch::values) : out;
    read_values(kv, slice_, position, batch.n_rows, vectors);
    rope_.undo(slice_, position, batch.n_rows, vectors);
    if (model_) {
        transform_.value().apply(vectors, batch.n_rows, out);
    }
}

Rows<float> Reconstructor::scratch(Scratch which) const {
    thread_local std::array<std::vector<float>, 3> buffers;
    std::vector<float> &buffer = buffers[static_cast<size_t>(which)];
    buffer.resize(std::max(buffer.size(), max_batch_rows_ * row_stride()));
    return {buffer.data(), row_stride()};
}

RowsI16 &Reconstructor::scratch_i16() const {
    // Rows that lie a power of two apart would compete for a few sets of the CPU's caches.
    constexpr size_t kPadding = 32;
    thread_local RowsI16 buffer;
    buffer.stride = width_ + kPadding;
    buffer.values.resize(max_batch_rows_ * buffer.stride);
    buffer.units.resize(max_batch_rows_);
    return buffer;
}

} // namespace kvseq::codec::lossy
