// A section: what one lossy chunk holds for one stage.
//
// Frozen: this is part of the stored format.
#pragma once

#include "base/bytes.h"
#include "codec/common/payload.h"
#include "entropy/residuals.h"

#include <vector>

namespace kvseq::codec::lossy {

// Rows are reconstructed in tiles of this many, counted from their chunk's start.
constexpr size_t kTileTokens = 64;
// Each tile carries a correction that is added to all its rows. It is quantized at this fraction of the step.
constexpr float kTileMeanStep = 1.0F / 16;
// A blend is a fraction from 0 to 1, stored in four bits as a number from 0 to this.
constexpr int kMaxBlendCode = 15;

struct Section {
    // The number of values in a row.
    size_t width = 0;
    // Without a profile, a code for the step of each K head and then of each V head. See decode_step().
    Bytes head_steps;
    // With Method::calibrated, the factor on each row's step, in quarter octaves. See row_step_scale().
    std::vector<int8_t> row_steps;
    // The rows that are kept as the cache's own bytes, in rising order, and those bytes.
    std::vector<uint32_t> exact_rows;
    Bytes exact_bytes;
    // With an expected KV, how far each row's prediction is blended with it. Two rows share a byte.
    Bytes blends;
    // `width` quantized corrections for each tile.
    std::vector<int16_t> tile_means;
    // The quantized residuals, as entropy::encode_residuals() codes them.
    View residuals;

    // Parses the section of a chunk of `n_rows`. The residuals point into `coded`. Throws KVSEQ_ERR_FORMAT.
    static Section read(View coded, Method method, size_t n_rows);
    Bytes write() const;
    // Returns the section of the first `n_kept` rows alone, which decode exactly as before.
    static Bytes shorten(View coded, Method method, size_t n_rows, size_t n_kept);

    // The expected KV's share of a row's prediction.
    float blend(size_t row) const {
        if (blends.empty()) {
            return 0;
        }
        const int code = (blends[row / 2] >> blend_shift(row)) & kMaxBlendCode;
        return static_cast<float>(code) / kMaxBlendCode;
    }
    // The row's code must still be 0.
    void set_blend_code(size_t row, int code) { blends[row / 2] |= static_cast<uint8_t>(code << blend_shift(row)); }

  private:
    static int blend_shift(size_t row) { return row % 2 == 0 ? 0 : 4; }
};

// A row's step is its chunk's, times 2 to the power of a quarter of the row's code.
constexpr int kRowStepsPerOctave = 4;
constexpr int kMaxRowStepCode = 32; // in magnitude
float row_step_scale(int code);

// A head's step is stored in a byte, with eight codes to each octave from 2^-20 up. Encoding rounds down.
float decode_step(uint8_t code);
uint8_t encode_step(float step);

} // namespace kvseq::codec::lossy
