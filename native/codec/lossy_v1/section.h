// What one lossy chunk holds for one stage.
#pragma once

#include "entropy/residuals.h"

namespace kvseq::codec {

// Tokens are reconstructed in tiles of this many, counted from their chunk's start. An error that many
// tokens share adds up in attention, so each tile's mean error is sent too, at this fraction of the step.
constexpr size_t kTileTokens = 64;
constexpr float kMeanStep = 1.0F / 16;

struct Section {
    size_t width = 0;
    Bytes head_steps; // without a profile: one for each K head, then each V head
    // Rows kept as the cache's own bytes: the first tokens, and any that the quantizer could not serve.
    std::vector<uint32_t> exact_rows;
    Bytes exact;
    Bytes blends; // with an expected KV: how far each row's prediction leans to it, in 15ths, two rows to a byte
    std::vector<int16_t> tile_means; // `width` for each tile
    View residuals;

    float blend(size_t row) const {
        return blends.empty() ? 0 : static_cast<float>(blends[row / 2] >> 4 * (row % 2) & 15) / 15;
    }
    Bytes write() const;
    // Throws KVSEQ_ERR_FORMAT. The residuals point into `coded`.
    static Section read(View coded, size_t n_rows);
    // The section of the first `kept` rows.
    static Bytes shorten(View coded, size_t n_rows, size_t kept);
};

// Steps are an eighth of an octave apart.
float step_of(uint8_t code);
uint8_t code_of(float step);

} // namespace kvseq::codec
