#include "calibrate/common/fit.h"

#include "calibrate/common/coded_space.h"
#include "calibrate/common/quantized_weights.h"
#include "calibrate/common/taps.h"
#include "codec/lossy/encoder/lossy_encoder.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>

namespace kvseq::calibrate {
namespace {

using codec::StageModel;
using codec::lossy::LossyEncoder;

// The step that the documents are quantized with. It lies between the two levels', so that one set of maps serves both.
constexpr float kFitStep = 1.4F;
// Roughly the share of a matched row that prediction along the sequence will remove, for each kind of match.
constexpr std::array<float, codec::kMatchKinds> kMatchShare{0, 0.4F, 0.55F, 0.7F, 0.8F};

// Adds ridge regression's penalty to the Gram matrix of `n_samples` samples. One part of the penalty is relative to the
// inputs' energy, and keeps the matrix well conditioned. The other acts as noise of a fixed variance on each input.
Matrix with_ridge(Matrix gram_matrix, size_t n_samples) {
    constexpr float kRelativePenalty = 1e-4F;
    constexpr float kNoiseVariance = 0.05F;
    gram_matrix.add_to_diagonal(kRelativePenalty * gram_matrix.mean_diagonal() +
                                kNoiseVariance * static_cast<float>(n_samples));
    return gram_matrix;
}

// Returns StageModel::summary_scale for these joint values, with room for a memory whose values are of their mean size.
//
// A summary's row is rounded to 7 bits with one unit, and a model's values can differ in size by a thousand times. So
// each is scaled most of the way to a variance of 1: not all of it, since unfamiliar text makes some small ones large.
std::vector<float> summary_scales(const Matrix &joint, size_t n_memory) {
    constexpr float kPowerOfVariance = -0.375F;
    constexpr float kMinVariance = 0.1F; // about what quantizing adds
    std::vector<float> scales = column_mean_squares(joint);
    const float mean_variance = std::accumulate(scales.begin(), scales.end(), 0.0F) / static_cast<float>(scales.size());
    scales.resize(joint.n_columns + n_memory, mean_variance);
    for (float &scale : scales) {
        scale = std::pow(kMinVariance + scale, kPowerOfVariance);
    }
    return scales;
}

// Turns weights for a stage's joint values and memory into weights for its summary, which has them scaled.
Matrix for_summary_of(const StageModel &model, Matrix weights) {
    for (size_t input = 0; input < weights.n_rows; ++input) {
        for (size_t output = 0; output < weights.n_columns; ++output) {
            weights[input][output] /= model.floats(StageModel::summary_scale)[input];
        }
    }
    return weights;
}

Bytes write_stage(const StageModel &model) {
    Writer out;
    for (const View &part : model.parts) {
        out.block(part);
    }
    return std::move(out.bytes);
}

// A copy of an encoder's summary, with which it can quantize a stage again.
class SavedSummary {
  public:
    explicit SavedSummary(const codec::lossy::Summary &summary)
        : values_(summary.values.view().copy()), units_(summary.units) {}

    void restore(codec::lossy::Summary &summary) const {
        std::copy(values_.begin(), values_.end(), summary.values.data());
        summary.units = units_;
    }

  private:
    Bytes values_;
    std::vector<float> units_;
};

// Fills in the predictors and axes of a profile whose stages have their coded spaces. A Matrix of samples has the rows
// of Samples. A stage's targets are its joint values.
class StageFitter {
  public:
    StageFitter(codec::Profile &profile, const ProfileDims &dims, std::vector<CodedSpace> spaces,
                const std::vector<Document> &documents, const Samples &samples, Pool &pool);

    // Stages must come in order.
    void fit_stage(size_t stage);
    // Takes the maps from what write_stage() returned, in place of fitting them.
    void restore_stage(size_t stage, View maps);

  private:
    size_t n_rows() const { return samples_.n_rows(); }
    size_t document_length() const { return samples_.document_length(); }

    void add_encoder(const Document &document);
    void save_summaries();
    void quantize_documents(size_t stage);

    Matrix read_summaries(size_t stage) const;
    Matrix regress(size_t stage, const Matrix &inputs, const Matrix &targets) const;
    Matrix novel_part(size_t stage, const Matrix &samples) const;

    const Matrix &targets_of(size_t stage);
    Matrix fit_draft_inputs(size_t stage);
    Matrix fit_mix(size_t stage, const Matrix &summaries, QuantizedWeights &mix);
    Matrix fit_axes(size_t stage, const Matrix &unpredicted);
    Matrix fit_summary(size_t stage, const Matrix &summaries, QuantizedWeights mix);
    Matrix fit_memory(size_t stage, const Matrix &summaries, const Matrix &reconstructed);
    Matrix fit_direct_mix(size_t stage, const Matrix &summaries, Matrix direct);
    void fit_taps(size_t stage, TapFitter &taps, const Matrix &residuals);

    codec::Profile &profile_;
    const ProfileDims &dims_;
    const std::vector<CodedSpace> spaces_;
    const std::vector<Document> &documents_;
    const Samples &samples_;
    Pool &pool_;
    std::deque<LossyEncoder> encoders_;          // one for each document
    std::vector<SavedSummary> summaries_before_; // each encoder's, from before the current stage
    std::map<size_t, Matrix> targets_;           // by stage: this one's, and those that the memory has looked ahead to
};

StageFitter::StageFitter(codec::Profile &profile, const ProfileDims &dims, std::vector<CodedSpace> spaces,
                         const std::vector<Document> &documents, const Samples &samples, Pool &pool)
    : profile_(profile), dims_(dims), spaces_(std::move(spaces)), documents_(documents), samples_(samples),
      pool_(pool) {
    for (const Document &document : documents) {
        add_encoder(document);
    }
}

// A document is quantized as one long chunk that lies far behind, and is never written out.
void StageFitter::add_encoder(const Document &document) {
    codec::ChunkRange whole;
    whole.count = document.kv.n_tokens;
    whole.used = whole.count;
    whole.step = kFitStep;
    constexpr size_t kContextChunks = 0;
    codec::lossy::Reconstructor reconstructor(profile_.method(), profile_.geometry, dims_.max_joint() + dims_.memory,
                                              document.kv, document.tokens,
                                              codec::lossy::RowLayout({whole}, kContextChunks), pool_);
    if (document.draft) {
        reconstructor.use_side_information(*document.draft, profile_.draft);
    }
    codec::lossy::RatePlan plan;
    plan.is_exact.resize(profile_.n_sinks, true);
    plan.is_exact.resize(whole.count, false);
    plan.needs.resize(whole.count);
    encoders_.emplace_back(std::move(reconstructor), std::move(plan), codec::RateRules());
}

void StageFitter::save_summaries() {
    summaries_before_.clear();
    for (LossyEncoder &encoder : encoders_) {
        summaries_before_.emplace_back(encoder.summary());
    }
}

void StageFitter::restore_stage(size_t stage, View maps) {
    Reader in(maps);
    for (View &part : profile_.stages[stage].parts) {
        part = profile_.keep(in.block().copy());
    }
    save_summaries();
    quantize_documents(stage);
    targets_.erase(stage);
}

// Quantizes a stage with the maps that it has so far.
void StageFitter::quantize_documents(size_t stage) {
    const std::vector<View> no_context;
    for (size_t document = 0; document < documents_.size(); ++document) {
        summaries_before_[document].restore(encoders_[document].summary());
        encoders_[document].quantize_stage(stage, &profile_.stages[stage], no_context, codec::lossy::ReferenceRows());
        documents_[document].state->release();
    }
}

// The documents are quantized after each group of maps, since the next group is fitted to what a decoder will have.
void StageFitter::fit_stage(size_t stage) {
    StageModel &model = profile_.stages[stage];
    const codec::Slice slice = profile_.geometry.slice(stage);
    const Matrix summaries = stage > 0 && dims_.across_layers ? read_summaries(stage - 1) : Matrix(n_rows(), 0);
    save_summaries();

    QuantizedWeights mix;
    Matrix joint_residuals = fit_mix(stage, summaries, mix);
    joint_residuals = product(joint_residuals, fit_axes(stage, joint_residuals), &pool_);
    TapFitter taps(slice.width(), slice.layer == 0);
    model.parts[StageModel::taps] = taps.initial();
    const Matrix own_summaries = fit_summary(stage, summaries, std::move(mix));

    const size_t n_direct = slice.width() - joint_residuals.n_columns;
    Matrix direct = read_coded(profile_, stage, samples_, pool_).column_range(0, n_direct);
    if (dims_.predicts_direct && n_direct > 0) {
        direct = fit_direct_mix(stage, own_summaries, std::move(direct));
        quantize_documents(stage);
    }

    fit_taps(stage, taps, side_by_side(joint_residuals, direct));
    quantize_documents(stage);
    targets_.erase(stage);
}

// Adds the memory's weights to `mix`, sets the stage's mix and summary_scale, and returns the stage's own summaries.
Matrix StageFitter::fit_summary(size_t stage, const Matrix &summaries, QuantizedWeights mix) {
    StageModel &model = profile_.stages[stage];
    const Matrix &joint = targets_of(stage);
    std::vector<float> scales = summary_scales(joint, dims_.memory);
    model.parts[StageModel::mix] = mix.packed;
    model.parts[StageModel::mix_scale] = mix.scales;
    model.parts[StageModel::summary_scale] = View(scales.data(), joint.n_columns * sizeof(float));
    quantize_documents(stage);
    Matrix own_summaries = read_summaries(stage);

    const bool is_last_stage = stage + 1 == profile_.stages.size();
    if (summaries.n_columns > 0 && dims_.memory > 0 && !is_last_stage) {
        const Matrix weights = fit_memory(stage, summaries, own_summaries);
        mix.append_i7(for_summary_of(profile_.stages[stage - 1], weights));
        own_summaries = side_by_side(own_summaries, product(summaries, weights, &pool_));
    }
    scales.resize(own_summaries.n_columns);
    model.parts[StageModel::mix] = profile_.keep(std::move(mix.packed));
    model.parts[StageModel::mix_scale] = profile_.keep(std::move(mix.scales));
    model.parts[StageModel::summary_scale] = profile_.keep(std::move(scales));
    return own_summaries;
}

// Returns the joint values and the memory that the encoders last wrote, at that stage. The rows of sinks are zero.
Matrix StageFitter::read_summaries(size_t stage) const {
    const StageModel &model = profile_.stages[stage];
    const float *scales = model.floats(StageModel::summary_scale);
    Matrix all(n_rows(), model.summary_width());
    for (size_t row = 0; row < n_rows(); ++row) {
        const codec::lossy::Summary &summary = encoders_[row / document_length()].reconstructor().summary();
        const size_t position = row % document_length();
        const float unit = samples_.is_sink(row) ? 0 : summary.units[position];
        const uint8_t *stored = summary.rows()[position];
        for (size_t c = 0; c < all.n_columns; ++c) {
            all[row][c] = unit * static_cast<float>(kernels::value_of_i7(stored[c])) / scales[c];
        }
    }
    return all;
}

// Returns the weights that best predict the targets' novel part from the inputs'.
Matrix StageFitter::regress(size_t stage, const Matrix &inputs, const Matrix &targets) const {
    const Matrix novel_inputs = novel_part(stage, inputs);
    return solve(with_ridge(transposed_product(novel_inputs, novel_inputs, &pool_), n_rows()),
                 transposed_product(novel_inputs, novel_part(stage, targets), &pool_));
}

// Takes from each row about what prediction along the sequence will, so that a map is fitted to the rest. The
// rows are then weighed for that stage.
Matrix StageFitter::novel_part(size_t stage, const Matrix &samples) const {
    Matrix result = samples;
    for (size_t document = 0; dims_.along_sequence && document < documents_.size(); ++document) {
        const size_t first_row = document * document_length();
        const codec::lossy::TokenMatches &matches = encoders_[document].reconstructor().matches();
        for (size_t position = 0; position < document_length(); ++position) {
            const codec::lossy::TokenMatch match = matches.rows[position];
            const float *matched_row = samples[first_row + match.row];
            float *row = result[first_row + position];
            for (size_t c = 0; c < samples.n_columns; ++c) {
                row[c] -= kMatchShare[match.kind] * matched_row[c];
            }
        }
    }
    return weigh_rows(std::move(result), spaces_[stage].weights);
}

const Matrix &StageFitter::targets_of(size_t stage) {
    if (targets_.count(stage) == 0) {
        const Matrix x = read_coded(profile_, stage, samples_, pool_);
        const size_t n_joint = spaces_[stage].joint_width;
        targets_[stage] = x.column_range(x.n_columns - n_joint, n_joint);
    }
    return targets_[stage];
}

// Returns the draft model's vectors for a stage, with each channel at mean 0 and variance 1, and sets the stage's
// draft_norm to do the same.
Matrix StageFitter::fit_draft_inputs(size_t stage) {
    constexpr float kMinVariance = 1e-6F; // for a channel that never changes
    Matrix vectors = samples_.read_draft(profile_.draft, codec::draft_slice(profile_.geometry, profile_.draft, stage));
    const std::vector<float> means = samples_.centre(vectors);
    const size_t width = vectors.n_columns;

    const std::vector<float> variances = column_mean_squares(vectors);
    std::vector<float> inverse_deviations(width);
    for (size_t c = 0; c < width; ++c) {
        inverse_deviations[c] = 1 / std::sqrt(kMinVariance + variances[c]);
    }
    for (size_t row = 0; row < n_rows(); ++row) {
        for (size_t c = 0; c < width; ++c) {
            vectors[row][c] *= inverse_deviations[c];
        }
    }

    std::vector<float> norm = means;
    norm.insert(norm.end(), inverse_deviations.begin(), inverse_deviations.end());
    profile_.stages[stage].parts[StageModel::draft_norm] = profile_.keep(std::move(norm));
    return vectors;
}

// Regresses the stage's targets on the previous stage's summaries, and on the draft model's KV if there is any. Appends
// the summaries' weights to `mix`, sets the stage's draft_mix, and returns what is left of the targets.
Matrix StageFitter::fit_mix(size_t stage, const Matrix &summaries, QuantizedWeights &mix) {
    const Matrix &targets = targets_of(stage);
    const bool has_draft_kv = documents_[0].draft.has_value();
    const Matrix with_draft_kv = has_draft_kv ? side_by_side(summaries, fit_draft_inputs(stage)) : Matrix();
    const Matrix &inputs = has_draft_kv ? with_draft_kv : summaries;
    if (inputs.n_columns == 0) {
        return targets;
    }

    const Matrix weights = regress(stage, inputs, targets);
    if (summaries.n_columns > 0) {
        mix.append_i7(for_summary_of(profile_.stages[stage - 1], weights.row_range(0, summaries.n_columns)));
    }
    if (has_draft_kv) {
        QuantizedWeights draft_mix;
        draft_mix.append_i7(weights.row_range(summaries.n_columns, weights.n_rows - summaries.n_columns));
        StageModel &model = profile_.stages[stage];
        model.parts[StageModel::draft_mix] = profile_.keep(std::move(draft_mix.packed));
        model.parts[StageModel::draft_scale] = profile_.keep(std::move(draft_mix.scales));
    }

    Matrix unpredicted = targets;
    unpredicted.add(product(inputs, weights, &pool_), -1);
    return unpredicted;
}

// Sets the stage's axes to the principal axes of what prediction leaves, and returns them as columns.
Matrix StageFitter::fit_axes(size_t stage, const Matrix &unpredicted) {
    const size_t width = unpredicted.n_columns;
    Matrix axes(width, width);
    if (dims_.rotate) {
        const Matrix novel = novel_part(stage, unpredicted);
        axes = principal_axes(transposed_product(novel, novel, &pool_));
    } else {
        axes.add_to_diagonal(1);
    }

    // A profile stores the decoder's direction, from the axes back to the values.
    QuantizedWeights onto_axes;
    onto_axes.append_i8(axes);
    const kernels::WeightsI8 weights{onto_axes.packed.data(), width, width};
    StageModel &model = profile_.stages[stage];
    model.parts[StageModel::axes] = profile_.keep(kernels::transpose(weights));
    model.parts[StageModel::axis_scale] = profile_.keep(std::move(onto_axes.scales));
    return axes;
}

// Returns the map from the previous stage's summaries to this stage's memory.
//
// The next stage gets this one's reconstruction anyway. The memory is whatever else in the summaries best predicts the
// stages to come, which makes the pair a reduced-order Kalman filter over depth.
Matrix StageFitter::fit_memory(size_t stage, const Matrix &summaries, const Matrix &reconstructed) {
    // Take out of the summaries what the reconstruction tells of them.
    const Matrix reconstructed_gram = transposed_product(reconstructed, reconstructed, &pool_);
    const Matrix explained =
        solve(with_ridge(reconstructed_gram, n_rows()), transposed_product(reconstructed, summaries, &pool_));
    Matrix unexplained = summaries;
    unexplained.add(product(reconstructed, explained, &pool_), -1);

    // The stages to come are sampled by the next two, and a later one.
    const std::array<size_t, 3> later_stages{stage + 1, stage + 2, stage + 4};
    Matrix cross_products(0, summaries.n_columns);
    for (const size_t later_stage : later_stages) {
        if (later_stage < profile_.stages.size()) {
            const Matrix part = transposed_product(targets_of(later_stage), unexplained, &pool_);
            cross_products.values.insert(cross_products.values.end(), part.values.begin(), part.values.end());
            cross_products.n_rows += part.n_rows;
        }
    }
    Matrix weights = best_predictors(with_ridge(transposed_product(unexplained, unexplained, &pool_), n_rows()),
                                     cross_products.transposed(), std::min(dims_.memory, summaries.n_columns), pool_);

    // Each value of the memory is made as large as the joint ones are in the mean, which summary_scales() expects.
    constexpr float kMinEnergy = 1e-12F;
    const Matrix memory = product(summaries, weights, &pool_);
    const Matrix memory_gram = transposed_product(memory, memory, &pool_);
    const float wanted_norm = std::sqrt(reconstructed_gram.mean_diagonal());
    for (size_t input = 0; input < weights.n_rows; ++input) {
        for (size_t output = 0; output < weights.n_columns; ++output) {
            weights[input][output] *= wanted_norm / std::sqrt(memory_gram[output][output] + kMinEnergy);
        }
    }
    return weights;
}

// Regresses the direct values on the stage's own summaries, and returns what is left of them.
Matrix StageFitter::fit_direct_mix(size_t stage, const Matrix &summaries, Matrix direct) {
    StageModel &model = profile_.stages[stage];
    const Matrix weights = regress(stage, summaries, direct);
    QuantizedWeights direct_mix;
    direct_mix.append_i7(for_summary_of(model, weights));
    model.parts[StageModel::direct_mix] = profile_.keep(std::move(direct_mix.packed));
    model.parts[StageModel::direct_scale] = profile_.keep(std::move(direct_mix.scales));

    direct.add(product(summaries, weights, &pool_), -1);
    return direct;
}

// Fits the stage's taps to predict the residuals from the history that the encoders last wrote.
void StageFitter::fit_taps(size_t stage, TapFitter &taps, const Matrix &residuals) {
    for (size_t document = 0; document < documents_.size(); ++document) {
        const codec::lossy::Reconstructor &reconstructor = encoders_[document].reconstructor();
        const size_t first_row = document * document_length();
        taps.observe(reconstructor.matches(), reconstructor.history(), residuals.rows().at(first_row),
                     &spaces_[stage].weights[first_row]);
    }
    std::vector<int8_t> fitted = dims_.along_sequence ? taps.fit() : std::vector<int8_t>(taps.initial().size(), 0);
    profile_.stages[stage].parts[StageModel::taps] = profile_.keep(std::move(fitted));
}

} // namespace

double fitting_cost(const ProfileDims &dims, const codec::Geometry &geometry, uint64_t n_weights) {
    constexpr double kCostPerProfileByte = 9; // beside that of one of the model's weights in prefill
    return kCostPerProfileByte * static_cast<double>(dims.profile_bytes(geometry)) / static_cast<double>(n_weights);
}

uint64_t fitting_bytes(const ProfileDims &dims, const codec::Geometry &geometry, size_t n_tokens) {
    // Fitting holds up to about this many matrices with a row for every fitted token: of a layer, and of its summary.
    constexpr uint64_t kLayerMatrices = 7;
    constexpr uint64_t kSummaryMatrices = 10;
    const uint64_t width = geometry.max_stage_width();
    const uint64_t summary_width = std::min<uint64_t>(width, dims.max_joint()) + dims.memory;
    const uint64_t row_values = kLayerMatrices * width + kSummaryMatrices * summary_width;
    return n_tokens * row_values * sizeof(float);
}

codec::Profile fit_profile(codec::Geometry geometry, const codec::Geometry &draft_geometry, const ProfileDims &dims,
                           const Sensitivity &sensitivity, double kl_per_value, const std::vector<Document> &documents,
                           double token_cost, Pool &pool, Progress &progress, const Workspace *kept_stages) {
    codec::Profile profile;
    profile.geometry = std::move(geometry);
    profile.draft = draft_geometry;
    profile.n_sinks = sensitivity.count_sinks();
    profile.stages.resize(profile.geometry.n_stages());

    const auto n_tokens = static_cast<double>(documents.size() * documents[0].kv.n_tokens);
    const double stage_cost = token_cost * n_tokens / static_cast<double>(profile.stages.size());
    const Samples samples(documents, profile.geometry, pool);
    StageFitter fitter(profile, dims, fit_coded_spaces(profile, dims, sensitivity, kl_per_value, samples, pool),
                       documents, samples, pool);
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        const std::string name = join("stage-", stage);
        if (const std::optional<Bytes> kept = kept_stages ? kept_stages->find(name) : std::nullopt) {
            fitter.restore_stage(stage, *kept);
        } else {
            fitter.fit_stage(stage);
            if (kept_stages) {
                kept_stages->put(name, write_stage(profile.stages[stage]));
            }
        }
        progress.advance(stage_cost);
    }
    profile.check();
    return profile;
}

} // namespace kvseq::calibrate
