#include "codec/lossy/lossy_decoder.h"

#include "codec/common/values.h"

#include <algorithm>
#include <cstring>

namespace kvseq::codec::lossy {

void undo_sensitivity_transform(const Reconstructor &reconstructor, const Batch &batch, Rows<float> values) {
    const StageModel &model = *reconstructor.model();
    const Slice &slice = reconstructor.slice();
    RowsI16 &rounded = reconstructor.scratch_i16();
    std::vector<int16_t> in_order(slice.width());
    std::vector<size_t> places;
    for (size_t column = 0; column < slice.width(); column += kOrderGroup) {
        places.push_back(model.column_in_heads(column));
    }
    for (size_t row = 0; row < batch.n_rows; ++row) {
        rounded.units[row] = kernels::quantize_row_i16(values[row], in_order.data(), slice.width());
        int16_t *in_heads = rounded.rows()[row];
        for (size_t group = 0; group < places.size(); ++group) {
            // Unlike std::copy_n, this is compiled to two moves.
            std::memcpy(in_heads + places[group], &in_order[group * kOrderGroup], kOrderGroup * sizeof(int16_t));
        }
        std::copy_n(model.floats(StageModel::mean), slice.width(), values[row]);
    }
    for (size_t part = 0; part < slice.n_parts(); ++part) {
        const size_t offset = slice.part_offset(part);
        kernels::Product product =
            rounded.added_to(values.at(0, offset), batch.n_rows, model.basis_weights(slice, part));
        product.in = product.in.at(0, offset);
        product.scales = model.floats(StageModel::basis_scale) + offset;
        kernels::multiply(product);
    }
}

void write_tile(const Reconstructor &reconstructor, const Tile &tile, Rows<float> vectors) {
    const state::Kv &kv = reconstructor.kv();
    const Slice &slice = reconstructor.slice();
    const RowLayout &layout = reconstructor.layout();
    const size_t first_position = layout.position_of(tile.first_row);
    reconstructor.rope().apply(slice, first_position, tile.n_rows, vectors);
    write_values(kv, slice, first_position, tile.n_rows, vectors);

    const Section &section = reconstructor.section(tile.chunk);
    for (size_t i = 0; i < section.exact_rows.size(); ++i) {
        const size_t position = layout.chunks[tile.chunk].begin + section.exact_rows[i];
        if (position >= first_position && position < first_position + tile.n_rows) {
            write_exact(kv, slice, position, &section.exact_bytes[i * exact_size(kv, slice)]);
        }
    }
}

void LossyDecoder::decode_stage(size_t stage, const StageModel *model, const std::vector<View> &sections,
                                ReferenceRows reference_rows) {
    reconstructor_.begin_stage(stage, model, std::move(reference_rows));

    // A column whose integers are all zero has residuals of zero, which the history then holds already.
    // That is not so in a delta, whose predictions come from outside.
    const size_t n_live_columns = read_sections(sections);
    const size_t n_columns = reconstructor_.has_reference_rows() ? reconstructor_.width() : n_live_columns;
    const size_t n_chunks = reconstructor_.layout().chunks.size();
    reconstructor_.for_each_column_block(
        0, n_columns, [&](ColumnBlock &block) { reconstructor_.reconstruct_residuals(n_chunks, block); });

    if (reconstructor_.expected_kv()) {
        reconstructor_.prepare_transform();
    }
    const std::vector<Batch> &batches = reconstructor_.batches();
    reconstructor_.pool().each(batches.size(), [&](size_t i) { decode_batch(batches[i]); });
}

// Returns a column from which on the integers of every chunk are zero.
size_t LossyDecoder::read_sections(const std::vector<View> &sections) {
    std::vector<size_t> n_live_columns(sections.size());
    reconstructor_.pool().each(sections.size(), [&](size_t chunk) {
        n_live_columns[chunk] = reconstructor_.read_section(chunk, sections[chunk]);
    });
    return *std::max_element(n_live_columns.begin(), n_live_columns.end());
}

void LossyDecoder::decode_batch(const Batch &batch) {
    const Rows<float> values = reconstructor_.scratch(Reconstructor::Scratch::values);
    if (reconstructor_.expected_kv()) {
        // The expected KV is read first, since reading it overwrites `values`.
        const Rows<float> expected = reconstructor_.scratch(Reconstructor::Scratch::expected);
        reconstructor_.read_transformed(*reconstructor_.expected_kv(), batch, expected);
        reconstructor_.predict_values(batch, values);
        reconstructor_.blend_expected(batch, expected, values);
    } else {
        reconstructor_.predict_values(batch, values);
    }

    if (reconstructor_.model()) {
        reconstructor_.add_joint_residuals(batch, values);
        reconstructor_.add_tile_means(batch, reconstructor_.joint(), values);
        reconstructor_.write_summary(batch, values);
        reconstructor_.add_direct_prediction(batch, values);
    }
    reconstructor_.add_direct_residuals(batch, values);
    reconstructor_.add_tile_means(batch, reconstructor_.direct(), values);

    if (reconstructor_.model()) {
        undo_sensitivity_transform(reconstructor_, batch, values);
    }
    for (const Tile &tile : batch.tiles) {
        write_tile(reconstructor_, tile, values.at(batch.offset_of(tile)));
    }
}

} // namespace kvseq::codec::lossy
