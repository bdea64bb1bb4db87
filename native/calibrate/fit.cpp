#include "calibrate/fit.h"

#include "calibrate/taps.h"
#include "codec/lossy_v1/encoder.h"

#include <cmath>
#include <deque>
#include <map>

namespace kvseq::calibrate {
namespace {

using codec::StageModel;

constexpr float kFitStep = 1.6F; // between the two levels, so that one set of maps serves both
// What prediction along the sequence removes, roughly, by kind of match. The maps are fitted to the rest.
constexpr std::array<float, codec::kMatchKinds> kMatchShare{0, 0.4F, 0.55F, 0.7F, 0.8F};

// Appends a matrix, whose columns are the outputs, as bytes with a scale for each column.
template <class Layout = kernels::WeightsI8>
void append_weights(const Matrix &m, std::vector<int8_t> &packed, std::vector<float> &scales) {
    constexpr float kLimit = std::is_same_v<Layout, kernels::WeightsI7> ? kernels::kMaxI7 : 127;
    const size_t start = packed.size();
    packed.resize(start + m.values.size());
    for (size_t output = 0; output < m.n_columns; ++output) {
        float largest = 1e-30F;
        for (size_t input = 0; input < m.n_rows; ++input) {
            largest = std::max(largest, std::abs(m[input][output]));
        }
        scales.push_back(largest / kLimit);
        for (size_t input = 0; input < m.n_rows; ++input) {
            packed[start + Layout::place(m.n_rows, output, input)] =
                static_cast<int8_t>(std::lround(m[input][output] / scales.back()));
        }
    }
}

// The part of a map that takes inputs [first, last), if there are any.
void append_rows(const Matrix &map, size_t first, size_t last, std::vector<int8_t> &packed,
                 std::vector<float> &scales) {
    if (first < last) {
        Matrix part(last - first, map.n_columns);
        std::copy_n(map[first], part.values.size(), part.values.begin());
        append_weights<kernels::WeightsI7>(part, packed, scales);
    }
}

Matrix side_by_side(const Matrix &left, const Matrix &right) {
    Matrix both(left.n_rows, left.n_columns + right.n_columns);
    for (size_t row = 0; row < both.n_rows; ++row) {
        std::copy_n(right[row], right.n_columns, std::copy_n(left.rows()[row], left.n_columns, both[row]));
    }
    return both;
}

// Ridge regression's matrix, for `count` samples.
Matrix ridged(Matrix gram, size_t count) {
    gram.add_to_diagonal(1e-4F * gram.mean_diagonal() + 0.05F * static_cast<float>(count));
    return gram;
}

Matrix minus(Matrix a, const Matrix &b) {
    a.add(b, -1);
    return a;
}

class Fitter {
  public:
    Fitter(codec::Profile &profile, const ProfileDims &dims, const Metrics &metrics,
           const std::vector<Document> &documents, Pool &pool)
        : profile_(profile), design_(dims), metrics_(metrics), documents_(documents), pool_(pool) {
        for (const Document &document : documents) {
            const state::Kv &kv = document.kv;
            length_ = kv.n_tokens;
            encoders_.emplace_back(profile.geometry, profile.geometry.widest() + dims.memory, kv, document.tokens,
                                   std::vector<codec::ChunkRange>{{0, kv.n_tokens, kv.n_tokens, kFitStep}}, 0,
                                   profile.n_sinks, pool);
            if (document.draft) {
                encoders_.back().use_side_information(*document.draft, profile.draft);
            }
        }
    }

    void fit_stage(size_t stage) {
        StageModel &model = profile_.stages[stage];
        const codec::Slice slice = profile_.geometry.slice(stage);
        const Matrix &targets = weighed(stage);
        const Matrix inputs = summaries(design_.across_layers ? handed_ : 0);

        std::vector<int8_t> mix;
        std::vector<float> mix_scales;
        Matrix residuals = targets;
        const Matrix drafted = documents_[0].draft ? side_by_side(inputs, draft_inputs(stage)) : Matrix();
        if (const Matrix &all = drafted.n_columns ? drafted : inputs; all.n_columns) {
            const Matrix novel = less_matches(all);
            const Matrix map =
                solve(ridged(gram(novel, novel, &pool_), novel.n_rows), gram(novel, less_matches(targets), &pool_));
            residuals.add(product(all, map, &pool_), -1);
            append_rows(map, 0, inputs.n_columns, mix, mix_scales);
            std::vector<int8_t> draft_mix;
            std::vector<float> draft_scales;
            append_rows(map, inputs.n_columns, map.n_rows, draft_mix, draft_scales);
            model.parts[StageModel::draft_mix] = profile_.keep(std::move(draft_mix));
            model.parts[StageModel::draft_scale] = profile_.keep(std::move(draft_scales));
        }
        model.parts[StageModel::mix] = mix;
        model.parts[StageModel::mix_scale] = mix_scales;
        const Matrix on_axes = product(residuals, fit_axes(model, residuals), &pool_);

        // A first pass shows what the decoder will have, from which to fit the taps and the memory.
        TapFitter taps(slice.width(), slice.layer == 0);
        model.parts[StageModel::taps] = taps.initial();
        std::vector<std::pair<Bytes, std::vector<float>>> saved;
        for (size_t i = 0; i < encoders_.size(); ++i) {
            saved.emplace_back(encoders_[i].summary().values.view().copy(), encoders_[i].summary().units);
            encoders_[i].quantize(stage, &model, {});
            taps.observe(encoders_[i].links(), encoders_[i].history(), on_axes.rows().at(i * length_));
            documents_[i].state->release();
        }
        if (inputs.n_columns && design_.memory && stage + 1 < profile_.stages.size()) {
            append_weights<kernels::WeightsI7>(fit_memory(stage, inputs, summaries(slice.width())), mix, mix_scales);
        }
        handed_ = std::max(slice.width(), mix_scales.size());
        model.parts[StageModel::taps] =
            profile_.keep(design_.along_sequence ? taps.fit() : std::vector<int8_t>(taps.initial().size()));
        model.parts[StageModel::mix] = profile_.keep(std::move(mix));
        model.parts[StageModel::mix_scale] = profile_.keep(std::move(mix_scales));

        for (size_t i = 0; i < encoders_.size(); ++i) {
            std::memcpy(encoders_[i].summary().values.data(), saved[i].first.data(), saved[i].first.size());
            encoders_[i].summary().units = saved[i].second;
            encoders_[i].quantize(stage, &model, {});
            documents_[i].state->release();
        }
        weighed_.erase(stage);
    }

  private:
    size_t n_rows() const { return length_ * documents_.size(); }
    bool is_sink(size_t row) const { return row % length_ < codec::kSinkTokens; }

    // All documents' values, or their drafts', with RoPE undone. Rows of sinks are the mean.
    Matrix read_all(const codec::Slice &slice, bool of_draft, std::vector<float> &mean) const {
        const codec::Rope rope((of_draft ? profile_.draft : profile_.geometry).frequencies, 0, length_, pool_);
        Matrix values(n_rows(), slice.width());
        pool_.each(documents_.size(), [&](size_t i) {
            const Document &document = documents_[i];
            codec::read_values(of_draft ? document.draft->kv : document.kv, slice, 0, length_,
                               values.rows().at(i * length_));
            rope.undo(slice, 0, length_, values.rows().at(i * length_));
            (of_draft ? document.draft_state : document.state)->release();
        });
        mean.assign(slice.width(), 0);
        const float share = 1 / static_cast<float>(n_rows() - codec::kSinkTokens * documents_.size());
        for (size_t row = 0; row < n_rows(); ++row) {
            for (size_t c = 0; !is_sink(row) && c < mean.size(); ++c) {
                mean[c] += share * values[row][c];
            }
        }
        for (size_t row = 0; row < n_rows(); ++row) {
            if (is_sink(row)) {
                std::copy(mean.begin(), mean.end(), values[row]);
            }
        }
        return values;
    }

    // The draft's values for a stage, each channel at a spread of 1, which this also sets.
    Matrix draft_inputs(size_t stage) {
        std::vector<float> norm;
        Matrix values = read_all(codec::draft_slice(profile_.geometry, profile_.draft, stage), true, norm);
        const size_t width = values.n_columns;
        std::vector<float> energies(width, 1e-6F);
        for (size_t i = 0; i < values.values.size(); ++i) {
            values.values[i] -= norm[i % width];
            energies[i % width] += values.values[i] * values.values[i] / static_cast<float>(n_rows());
        }
        for (const float energy : energies) {
            norm.push_back(1 / std::sqrt(energy));
        }
        for (size_t i = 0; i < values.values.size(); ++i) {
            values.values[i] *= norm[width + i % width];
        }
        profile_.stages[stage].parts[StageModel::draft_norm] = profile_.keep(std::move(norm));
        return values;
    }

    // All documents' vectors for a stage, in its basis, which this also sets. Rows of sinks are zero.
    const Matrix &weighed(size_t stage) {
        if (weighed_.count(stage)) {
            return weighed_[stage];
        }
        const codec::Geometry &geometry = profile_.geometry;
        const codec::Slice slice = geometry.slice(stage);
        std::vector<float> mean;
        Matrix values = read_all(slice, false, mean);

        std::vector<int8_t> basis;
        std::vector<float> scales;
        for (size_t part = 0; part < slice.n_parts(); ++part) {
            const size_t head = slice.head_of(part, geometry.layers[slice.layer].n_heads);
            const size_t start = basis.size(), size = slice.part_size(part);
            append_weights(basis_of(metrics_[slice.layer][head]).transposed(), basis, scales);
            for (size_t i = 0; i < size; ++i) { // it must stay invertible
                int8_t &diagonal = basis[start + kernels::WeightsI8::place(size, i, i)];
                diagonal = std::max<int8_t>(diagonal, 1);
            }
        }
        StageModel &model = profile_.stages[stage];
        model.parts[StageModel::mean] = profile_.keep(std::move(mean));
        model.parts[StageModel::basis] = profile_.keep(std::move(basis));
        model.parts[StageModel::basis_scale] = profile_.keep(std::move(scales));

        Matrix &result = weighed_[stage] = Matrix(n_rows(), slice.width());
        const codec::Weighing weighing(model, slice);
        pool_.each(documents_.size(), [&](size_t i) {
            weighing.apply(values.rows().at(i * length_), length_, result.rows().at(i * length_));
        });
        return result;
    }

    // The first `width` values of what the encoders last summarized.
    Matrix summaries(size_t width) {
        Matrix all(n_rows(), width);
        for (size_t row = 0; row < n_rows(); ++row) {
            const codec::Summary &summary = encoders_[row / length_].summary();
            const float unit = is_sink(row) ? 0 : summary.units[row % length_];
            const uint8_t *values = summary.rows()[row % length_];
            for (size_t c = 0; c < width; ++c) {
                all[row][c] = unit * static_cast<float>(kernels::value_of_i7(values[c]));
            }
        }
        return all;
    }

    Matrix less_matches(const Matrix &m) const {
        Matrix result = m;
        for (size_t row = 0; design_.along_sequence && row < n_rows(); ++row) {
            const codec::Links::Link link = encoders_[row / length_].links().rows[row % length_];
            const float *match = m[row - row % length_ + link.match];
            for (size_t c = 0; c < m.n_columns; ++c) {
                result[row][c] -= kMatchShare[link.kind] * match[c];
            }
        }
        return result;
    }

    Matrix fit_axes(StageModel &model, const Matrix &residuals) {
        const size_t width = residuals.n_columns;
        Matrix axes(width, width);
        axes.add_to_diagonal(1);
        if (design_.rotate) {
            const Matrix novel = less_matches(residuals);
            axes = principal_axes(gram(novel, novel, &pool_));
        }
        std::vector<int8_t> to_axes;
        std::vector<float> scales;
        append_weights(axes, to_axes, scales);
        model.parts[StageModel::axes] = profile_.keep(kernels::WeightsI8{to_axes.data(), width, width}.transposed());
        model.parts[StageModel::axis_scale] = profile_.keep(std::move(scales));
        return axes;
    }

    // The next stage gets this one's reconstruction anyway. The memory is what else in the inputs best
    // predicts the stages to come, which makes the pair a reduced-order Kalman filter over depth.
    Matrix fit_memory(size_t stage, const Matrix &inputs, const Matrix &reconstructed) {
        const Matrix own = gram(reconstructed, reconstructed, &pool_);
        const Matrix known = solve(ridged(own, n_rows()), gram(reconstructed, inputs, &pool_));
        const Matrix rest = minus(inputs, product(reconstructed, known, &pool_));
        Matrix cross(0, inputs.n_columns);
        for (const size_t ahead : {1U, 2U, std::max(4U, profile_.geometry.n_slices + 1)}) {
            if (stage + ahead < profile_.stages.size()) {
                const Matrix part = gram(weighed(stage + ahead), rest, &pool_);
                cross.values.insert(cross.values.end(), part.values.begin(), part.values.end());
                cross.n_rows += part.n_rows;
            }
        }
        Matrix map = best_predictors(ridged(gram(rest, rest, &pool_), n_rows()), cross.transposed(),
                                     std::min(design_.memory, inputs.n_columns), pool_);
        // One unit serves a whole row of the summary, so the memory is made as large as the rest.
        const Matrix memory = product(inputs, map, &pool_), energies = gram(memory, memory, &pool_);
        const float size = std::sqrt(own.mean_diagonal());
        for (size_t i = 0; i < map.values.size(); ++i) {
            const size_t c = i % map.n_columns;
            map.values[i] *= size / std::sqrt(energies[c][c] + 1e-12F);
        }
        return map;
    }

    codec::Profile &profile_;
    const ProfileDims &design_;
    const Metrics &metrics_;
    const std::vector<Document> &documents_;
    Pool &pool_;
    size_t length_ = 0, handed_ = 0;
    std::deque<codec::RunEncoder> encoders_;
    std::map<size_t, Matrix> weighed_;
};

} // namespace

double fitting_cost(const ProfileDims &dims, const codec::Geometry &geometry, uint64_t n_weights) {
    return 8 * static_cast<double>(dims.profile_bytes(geometry)) / static_cast<double>(n_weights);
}

codec::Profile fit_profile(codec::Geometry geometry, const codec::Geometry &draft, const ProfileDims &dims,
                           const Sensitivity &sensitivity, const std::vector<Document> &documents, double token_cost,
                           Pool &pool, Progress &progress) {
    codec::Profile profile;
    profile.geometry = std::move(geometry);
    profile.geometry.n_slices = dims.n_slices;
    profile.draft = draft;
    profile.n_sinks = sensitivity.n_sinks;
    profile.stages.resize(profile.geometry.n_stages());
    const auto n_tokens = static_cast<double>(documents.size() * documents[0].kv.n_tokens);
    Fitter fitter(profile, dims, sensitivity.metrics, documents, pool);
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        fitter.fit_stage(stage);
        progress.advance(token_cost * n_tokens / static_cast<double>(profile.stages.size()));
    }
    profile.check();
    return profile;
}

} // namespace kvseq::calibrate
