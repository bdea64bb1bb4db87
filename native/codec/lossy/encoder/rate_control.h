// Rate control: every decision that trades bytes against fidelity.
//
// The encoder asks here which step to use, which rows to keep exactly, and how to round. A decoder only sees the
// results, so a rule can change, or go, with no change of format. Each rule has a switch in RateRules, and
// `kvseq-bench rate-rules` measures what it buys.
#pragma once

#include "base/rows.h"
#include "codec/common/chunk.h"
#include "codec/common/encode_job.h"
#include "codec/common/encode_params.h"
#include "codec/lossy/encoder/importance.h"

#include <vector>

namespace kvseq::codec::lossy {

// ---- Before the first stage

// What a row's step must allow for at every stage, besides the row's own importance.
struct RowNeeds {
    float min_mean_importance = 1; // of the rows of its chunk
    float recency = 0;             // how far it counts as one of a prefix's last tokens
};

// What is decided once for all stages.
struct RatePlan {
    std::vector<ChunkRange> chunks; // with their steps and step scales
    std::vector<bool> is_exact;     // for each position, whether it is kept exactly at every stage
    std::vector<RowNeeds> needs;    // for each position, with Method::calibrated
    bool has_many_exact_rows = false;
};

// Plans the job's positions. `geometry` must fit its KV cache.
RatePlan plan_rate(const EncodeJob &job, const Geometry &geometry);

// ---- At each stage, before quantizing

// Returns Section::row_steps for a chunk, given the `model`'s prediction for each row, and each row's needs.
std::vector<int8_t> choose_row_steps(const RateRules &rules, const ImportanceModel &model,
                                     const std::vector<float> &importances, const RowNeeds *needs);

// Without a profile, returns the code of one head's step in a chunk. `head` holds its `head_size` values in each row.
uint8_t choose_head_step(const ChunkRange &chunk, Rows<const float> head, size_t head_size);

// A row must be kept exactly if any of its values is NaN, or larger than this in magnitude.
float max_quantized_value(const RateRules &rules, const ChunkRange &chunk, bool has_profile);

// How a row's prediction errors are rounded to integers. All quantities are in steps.
struct Rounding {
    float threshold = 0;      // a magnitude rounds up once its fraction reaches this, which is 0.5 for plain rounding
    float error_feedback = 0; // the share of its token's accumulated error that the row cancels
};

Rounding default_rounding(const RateRules &rules);
// Chooses for a row that is predicted from a reference row. `errors` are the row's differences from that, in steps.
Rounding reference_row_rounding(const RateRules &rules, const float *errors, size_t width);

// ---- At each stage, quantizing

// Quantizes a block of columns, one row after another.
class Quantizer {
  public:
    Quantizer(size_t width, size_t n_token_indices);

    // The following rows have these steps, each row times its own `step_scale`.
    void set_steps(const float *steps);
    // Codes the difference between `targets` and the prediction in `values` as `integers`, and leaves the
    // reconstruction in `values`. `token_index` is that of the row's TokenMatch.
    void quantize_row(Rounding rounding, float step_scale, size_t token_index, const float *targets, float *values,
                      int16_t *integers);

  private:
    size_t width_;
    std::vector<float> steps_;
    std::vector<float> inverse_steps_;
    std::vector<float> token_errors_; // for each token index and column, the error that has accumulated, in steps
};

// ---- At each stage, after quantizing

// A tile as the decoder will have it before its mean is added.
struct QuantizedTile {
    Rows<const float> targets;
    Rows<const float> values;
    size_t n_rows = 0;
    size_t width = 0;
    const float *steps = nullptr;  // one for each column
    const float *shares = nullptr; // for each row, the factor on the mean that is added to it
};

// Checks what quantizing has achieved. `is_exact` has a flag for each row, and this sets those of rows that came out
// too far from their targets. Writes the quantized mean error of the other rows to `tile_mean`.
void correct_tile(const RateRules &rules, const QuantizedTile &tile, uint8_t *is_exact, int16_t *tile_mean);

// ---- After the last stage

// Whether lossless coding has a chance to beat the `lossy_bytes` that the plan came to.
bool should_try_lossless(const EncodeJob &job, const RatePlan &plan, uint64_t lossy_bytes);

} // namespace kvseq::codec::lossy
