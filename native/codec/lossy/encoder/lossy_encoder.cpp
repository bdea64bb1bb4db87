#include "codec/lossy/encoder/lossy_encoder.h"

#include "base/cpu.h"
#include "codec/common/values.h"
#include "codec/lossy/encoder/ordered_sum.h"

#include <algorithm>
#include <cmath>

namespace kvseq::codec::lossy {
namespace {

// False if any value is NaN.
bool all_within(const float *values, size_t count, float limit) {
    float largest = 0;
    vectorized([&] { largest = kernels::largest_magnitude(values, count); });
    return largest <= limit;
}

void subtract(const float *a, const float *b, float *differences, size_t count) {
    vectorized([=] { std::transform(a, a + count, b, differences, std::minus<>()); });
}

} // namespace

LossyEncoder::LossyEncoder(Reconstructor reconstructor, RatePlan plan, const RateRules &rules)
    : reconstructor_(std::move(reconstructor)), rules_(rules), plan_(std::move(plan)) {
    const size_t n_rows = reconstructor_.layout().n_output_rows();
    targets_ = Buffer<float>(n_rows * reconstructor_.max_width());
    values_ = Buffer<float>(n_rows * reconstructor_.max_row_stride());
    integers_ = Buffer<int16_t>(n_rows * reconstructor_.max_width());
    is_exact_.resize(n_rows);
    importances_.resize(n_rows);
    roundings_.assign(n_rows, default_rounding(rules));
}

Rows<float> LossyEncoder::targets(size_t row) const {
    return Rows<float>{targets_.data(), reconstructor_.width()}.at(output_index(row));
}

Rows<float> LossyEncoder::values(size_t row) const {
    return Rows<float>{values_.data(), reconstructor_.row_stride()}.at(output_index(row));
}

Rows<int16_t> LossyEncoder::integers(size_t row) const {
    return Rows<int16_t>{integers_.data(), reconstructor_.width()}.at(output_index(row));
}

void LossyEncoder::quantize_stage(size_t stage, const StageModel *model, const std::vector<View> &context_sections,
                                  ReferenceRows reference_rows) {
    reconstructor_.begin_stage(stage, model, std::move(reference_rows));
    prepare_stage(context_sections);

    Pool &pool = reconstructor_.pool();
    const RowLayout &layout = reconstructor_.layout();
    const std::vector<Batch> &batches = reconstructor_.batches();
    pool.each(batches.size(), [&](size_t i) {
        predict_batch(batches[i]);
        for (const Tile &tile : batches[i].tiles) {
            mark_exact_rows(tile);
            predict_importances(tile);
        }
        if (model) {
            compute_joint_residuals(batches[i]);
        }
    });

    const size_t n_output_chunks = layout.chunks.size() - layout.n_context_chunks;
    pool.each(n_output_chunks, [&](size_t i) { choose_steps(layout.n_context_chunks + i); });
    if (model) {
        quantize_joint_values();
    }
    if (reconstructor_.direct_width() > 0) {
        quantize_direct_values();
    }
}

// Reconstructs the joint values as a decoder will, since the direct ones and the next stage are predicted from them.
void LossyEncoder::quantize_joint_values() {
    quantize_residuals(reconstructor_.joint());
    const std::vector<Batch> &batches = reconstructor_.batches();
    reconstructor_.pool().each(batches.size(), [&](size_t i) {
        const Rows<float> batch_values = values(batches[i].first_row);
        reconstructor_.add_joint_residuals(batches[i], batch_values);
        correct_batch(batches[i], reconstructor_.joint());
        reconstructor_.add_tile_means(batches[i], reconstructor_.joint(), batch_values);
        reconstructor_.write_summary(batches[i], batch_values);
        reconstructor_.add_direct_prediction(batches[i], batch_values);
    });
}

void LossyEncoder::quantize_direct_values() {
    const std::vector<Batch> &batches = reconstructor_.batches();
    reconstructor_.pool().each(batches.size(), [&](size_t i) { compute_direct_residuals(batches[i]); });
    quantize_residuals(reconstructor_.direct());
    reconstructor_.pool().each(batches.size(), [&](size_t i) {
        reconstructor_.add_direct_residuals(batches[i], values(batches[i].first_row));
        correct_batch(batches[i], reconstructor_.direct());
    });
}

// Inverts the stage's maps, reads the context's sections, and starts an empty section for each chunk of the output.
void LossyEncoder::prepare_stage(const std::vector<View> &context_sections) {
    const RowLayout &layout = reconstructor_.layout();
    const StageModel *model = reconstructor_.model();

    // In a short save these take much of the time, so they run side by side.
    std::vector<std::function<void()>> tasks;
    if (model) {
        tasks.emplace_back([&] { reconstructor_.prepare_transform(); });
        tasks.emplace_back([&] { projection_.emplace(*model); });
    }
    for (size_t chunk = 0; chunk < layout.n_context_chunks; ++chunk) {
        tasks.emplace_back([&, chunk] { reconstructor_.read_section(chunk, context_sections[chunk]); });
    }
    reconstructor_.pool().each(tasks.size(), [&](size_t i) { tasks[i](); });

    for (size_t chunk = layout.n_context_chunks; chunk < layout.chunks.size(); ++chunk) {
        const size_t n_rows = layout.chunks[chunk].count;
        Section section;
        section.width = reconstructor_.width();
        section.tile_means.resize(ceil_div(n_rows, kTileTokens) * section.width);
        if (reconstructor_.expected_kv()) {
            section.blends.resize(ceil_div(n_rows, 2));
        }
        reconstructor_.section(chunk) = std::move(section);
    }
}

// Reads the batch's targets, and predicts its values from the stage before and any side information.
void LossyEncoder::predict_batch(const Batch &batch) {
    reconstructor_.read_transformed(reconstructor_.kv(), batch, targets(batch.first_row));
    reconstructor_.predict_values(batch, values(batch.first_row));
    if (reconstructor_.expected_kv()) {
        const Rows<float> expected = reconstructor_.scratch(Reconstructor::Scratch::expected);
        reconstructor_.read_transformed(*reconstructor_.expected_kv(), batch, expected);
        for (const Tile &tile : batch.tiles) {
            choose_blends(tile, expected.at(batch.offset_of(tile)));
        }
        reconstructor_.blend_expected(batch, expected, values(batch.first_row));
    }
}

// Finds by least squares how far each row's prediction should move towards the expected KV.
void LossyEncoder::choose_blends(const Tile &tile, Rows<const float> expected) {
    const size_t width = reconstructor_.width();
    for (size_t i = 0; i < tile.n_rows; ++i) {
        const float *target = targets(tile.first_row)[i];
        const float *predicted = values(tile.first_row)[i];
        const auto direction = [&](size_t c) { return expected[i][c] - predicted[c]; };
        const float projection =
            ordered_sum(width, [&](size_t c) { return direction(c) * (target[c] - predicted[c]); });
        const float squared_length = ordered_sum(width, [&](size_t c) { return direction(c) * direction(c); });
        const float share = projection / squared_length;
        if (share > 0) { // which NaN is not
            const auto code = static_cast<int>(std::lround(kMaxBlendCode * std::min(share, 1.0F)));
            reconstructor_.section(tile.chunk).set_blend_code(tile.index * kTileTokens + i, code);
        }
    }
}

// An exact row takes its prediction as its target, so that its own values, which may be NaN, reach no other row.
void LossyEncoder::mark_exact_rows(const Tile &tile) {
    const size_t width = reconstructor_.width();
    const bool has_profile = reconstructor_.model() != nullptr;
    const float limit = max_quantized_value(rules_, reconstructor_.layout().chunks[tile.chunk], has_profile);
    for (size_t row = tile.first_row; row < tile.first_row + tile.n_rows; ++row) {
        const bool is_exact = plan_.is_exact[output_index(row)] || !all_within(targets(row).data, width, limit);
        is_exact_[output_index(row)] = is_exact;
        if (is_exact) {
            std::copy_n(values(row).data, width, targets(row).data);
        }
    }
}

void LossyEncoder::predict_importances(const Tile &tile) {
    if (reconstructor_.method() != Method::calibrated) {
        return;
    }
    const ImportanceModel model(*reconstructor_.model(), reconstructor_.width());
    for (size_t row = tile.first_row; row < tile.first_row + tile.n_rows; ++row) {
        importances_[output_index(row)] = model.predict(targets(row).data);
    }
}

// These two leave the batch's unquantized residuals in the history, where quantize_block() will replace them.

void LossyEncoder::compute_joint_residuals(const Batch &batch) {
    const size_t n_direct = reconstructor_.direct_width();
    const size_t n_joint = reconstructor_.joint_width();
    const Rows<float> differences = reconstructor_.scratch(Reconstructor::Scratch::values);
    const Rows<float> residuals = reconstructor_.scratch(Reconstructor::Scratch::temporary);
    for (size_t i = 0; i < batch.n_rows; ++i) {
        const size_t row = batch.first_row + i;
        subtract(targets(row).data + n_direct, values(row).data + n_direct, differences[i], n_joint);
    }
    projection_.value().apply(differences, batch.n_rows, residuals, reconstructor_.scratch_i16());
    for (size_t i = 0; i < batch.n_rows; ++i) {
        kernels::f32_to_f16(residuals[i], reconstructor_.history()[batch.first_row + i], n_joint);
    }
}

void LossyEncoder::compute_direct_residuals(const Batch &batch) {
    const ValueRange direct = reconstructor_.direct();
    float *differences = reconstructor_.scratch(Reconstructor::Scratch::values).data;
    for (size_t row = batch.first_row; row < batch.first_row + batch.n_rows; ++row) {
        subtract(targets(row).data, values(row).data, differences, direct.width);
        kernels::f32_to_f16(differences, reconstructor_.history()[row] + direct.first_in_y, direct.width);
    }
}

// With a profile of version 1, the plan has all the steps already.
void LossyEncoder::choose_steps(size_t chunk) {
    const RowLayout &layout = reconstructor_.layout();
    const Slice &slice = reconstructor_.slice();
    Section &section = reconstructor_.section(chunk);
    if (reconstructor_.method() == Method::calibrated) {
        const size_t first = output_index(layout.first_row(chunk));
        const std::vector<float> importances(&importances_[first], &importances_[first] + layout.chunks[chunk].count);
        const ImportanceModel model(*reconstructor_.model(), reconstructor_.width());
        section.row_steps = choose_row_steps(rules_, model, importances, &plan_.needs[first]);
    } else if (reconstructor_.method() == Method::uncalibrated) {
        for (size_t part = 0; part < slice.n_parts(); ++part) {
            const Rows<const float> head = targets(layout.first_row(chunk)).at(0, slice.part_offset(part));
            section.head_steps.push_back(choose_head_step(layout.chunks[chunk], head, slice.part_size(part)));
        }
    }
}

void LossyEncoder::quantize_residuals(ValueRange range) {
    const RowLayout &layout = reconstructor_.layout();
    if (reconstructor_.has_reference_rows()) {
        reconstructor_.pool().each(layout.tiles.size(), [&](size_t i) { choose_roundings(layout.tiles[i], range); });
    }
    reconstructor_.for_each_column_block(range.first_in_y, range.first_in_y + range.width, [&](ColumnBlock &block) {
        reconstructor_.reconstruct_residuals(layout.n_context_chunks, block);
        quantize_block(block);
    });
}

// Rows that have no reference row keep the default rounding.
void LossyEncoder::choose_roundings(const Tile &tile, ValueRange range) {
    const size_t first = range.first_in_y;
    const size_t width = range.width;
    const std::vector<float> steps = reconstructor_.steps_of(tile.chunk);
    std::vector<float> errors(width);
    std::vector<float> reference(width);
    for (size_t i = 0; i < tile.n_rows; ++i) {
        const size_t row = tile.first_row + i;
        if (!reconstructor_.reference_row(row)) {
            continue;
        }
        const float step_scale = reconstructor_.step_scale(tile.chunk, tile.index * kTileTokens + i);
        kernels::f16_to_f32(reconstructor_.history()[row] + first, errors.data(), width);
        kernels::f16_to_f32(reconstructor_.reference_row(row) + first, reference.data(), width);
        for (size_t c = 0; c < width; ++c) {
            errors[c] = (errors[c] - reference[c]) / (steps[first + c] * step_scale);
        }
        roundings_[output_index(row)] = reference_row_rounding(rules_, errors.data(), width);
    }
}

// The closed loop along the sequence: each row is predicted from the reconstructions of those before it.
void LossyEncoder::quantize_block(ColumnBlock &block) {
    const RowLayout &layout = reconstructor_.layout();
    const TokenMatches &matches = reconstructor_.matches();
    Quantizer quantizer(block.width, matches.n_token_indices);
    std::vector<float> unquantized(block.width);
    std::vector<float> residuals(block.width);

    for (size_t chunk = layout.n_context_chunks; chunk < layout.chunks.size(); ++chunk) {
        const ChunkRange &range = layout.chunks[chunk];
        const std::vector<float> steps = reconstructor_.steps_of(chunk);
        quantizer.set_steps(&steps[block.first]);
        for (size_t i = 0; i < range.count; ++i) {
            const size_t row = layout.first_row(chunk) + i;
            int16_t *row_integers = integers(row).data + block.first;
            reconstructor_.predict_residuals(chunk, row, block, residuals.data());
            if (is_exact_[output_index(row)]) {
                std::fill_n(row_integers, block.width, 0);
            } else {
                kernels::f16_to_f32(reconstructor_.history()[row] + block.first, unquantized.data(), block.width);
                quantizer.quantize_row(roundings_[output_index(row)], reconstructor_.step_scale(chunk, i),
                                       matches.rows[row].token_index, unquantized.data(), residuals.data(),
                                       row_integers);
            }
            block.predictor.push(row, residuals.data());
        }
    }
}

// Chooses the tile means of reconstructed values, and marks the rows that are too far from their targets as exact.
void LossyEncoder::correct_batch(const Batch &batch, ValueRange range) {
    const size_t first = range.first_in_x;
    for (const Tile &tile : batch.tiles) {
        const std::vector<float> steps = reconstructor_.steps_of(tile.chunk);
        std::vector<float> shares(tile.n_rows);
        for (size_t row = 0; row < tile.n_rows; ++row) {
            shares[row] = reconstructor_.tile_mean_share(tile, row);
        }
        QuantizedTile quantized;
        quantized.shares = shares.data();
        quantized.targets = targets(tile.first_row).at(0, first);
        quantized.values = values(tile.first_row).at(0, first);
        quantized.n_rows = tile.n_rows;
        quantized.width = range.width;
        quantized.steps = &steps[first];
        int16_t *tile_mean = &reconstructor_.section(tile.chunk).tile_means[tile.index * reconstructor_.width()];
        correct_tile(rules_, quantized, &is_exact_[output_index(tile.first_row)], tile_mean + first);
    }
}

std::vector<Bytes> LossyEncoder::write_sections() const {
    const RowLayout &layout = reconstructor_.layout();
    std::vector<Bytes> sections(layout.chunks.size() - layout.n_context_chunks);
    reconstructor_.pool().each(sections.size(),
                               [&](size_t i) { sections[i] = write_section(layout.n_context_chunks + i); });
    return sections;
}

Bytes LossyEncoder::write_section(size_t chunk) const {
    const state::Kv &kv = reconstructor_.kv();
    const Slice &slice = reconstructor_.slice();
    const ChunkRange &range = reconstructor_.layout().chunks[chunk];
    const size_t first_row = reconstructor_.layout().first_row(chunk);
    Section section = reconstructor_.section(chunk);

    for (uint32_t i = 0; i < range.count; ++i) {
        if (is_exact_[output_index(first_row + i)]) {
            section.exact_rows.push_back(i);
        }
    }
    const size_t row_bytes = exact_size(kv, slice);
    section.exact_bytes.resize(section.exact_rows.size() * row_bytes);
    for (size_t i = 0; i < section.exact_rows.size(); ++i) {
        read_exact(kv, slice, range.begin + section.exact_rows[i], &section.exact_bytes[i * row_bytes]);
    }

    // A profile's axes are in order of scale already, and a few rows do not repay the cost of storing an order.
    constexpr size_t kMinRowsToSort = 32;
    const bool sort_columns = !reconstructor_.model() && range.count >= kMinRowsToSort;
    const Bytes residuals =
        entropy::encode_residuals(integers(first_row).data, {range.count, section.width}, sort_columns);
    section.residuals = residuals;
    return section.write();
}

} // namespace kvseq::codec::lossy
