#include "codec/common/profile.h"

#include "codec/common/side_information.h"

#include <algorithm>
#include <cmath>
#include <iomanip>

namespace kvseq::codec {
namespace {

using PartSizes = std::array<size_t, StageModel::n_parts>;

// Where the basis of a part starts, in bytes. The offset of the part after the last is the size of them all.
size_t basis_offset(const Slice &slice, size_t part) {
    const size_t n_k_parts = std::min<size_t>(part, slice.n_heads);
    const size_t n_v_parts = part - n_k_parts;
    return n_k_parts * slice.head_k * slice.head_k + n_v_parts * slice.head_v * slice.head_v;
}

// The bytes that each part of a stage must have, if the stage before it has a summary of `mix_inputs` values.
PartSizes expected_sizes(const Profile &profile, size_t stage, size_t mix_inputs) {
    const Slice slice = profile.geometry.slice(stage);
    const size_t width = slice.width();
    const StageModel &model = profile.stages[stage];
    const size_t mix_outputs = model.mix_weights().outputs;
    const size_t joint = profile.version == 1 ? width : model.joint_width();

    PartSizes sizes{};
    sizes[StageModel::mean] = width * sizeof(float);
    sizes[StageModel::basis] = basis_offset(slice, slice.n_parts());
    sizes[StageModel::basis_scale] = width * sizeof(float);
    sizes[StageModel::mix] = mix_outputs * mix_inputs;
    sizes[StageModel::mix_scale] = mix_outputs * sizeof(float);
    sizes[StageModel::axes] = joint * joint;
    sizes[StageModel::axis_scale] = joint * sizeof(float);
    sizes[StageModel::taps] = kMatchKinds * kTaps * width;
    if (profile.version > 1) {
        sizes[StageModel::order] = width / kOrderGroup * sizeof(uint32_t);
        sizes[StageModel::importance] = StageModel::importance_size(width) * sizeof(float);
        if (model.parts[StageModel::summary_scale].size > 0) {
            sizes[StageModel::summary_scale] = model.summary_width() * sizeof(float);
        }
        if (model.parts[StageModel::direct_mix].size > 0 && joint < width) {
            sizes[StageModel::direct_mix] = (width - joint) * model.summary_width();
            sizes[StageModel::direct_scale] = (width - joint) * sizeof(float);
        }
    }
    if (!profile.draft.layers.empty()) {
        const size_t draft_width = draft_slice(profile.geometry, profile.draft, stage).width();
        sizes[StageModel::draft_norm] = 2 * draft_width * sizeof(float);
        sizes[StageModel::draft_mix] = draft_width * joint;
        sizes[StageModel::draft_scale] = joint * sizeof(float);
    }
    return sizes;
}

// A stage may have no mix. If it has one, there must be a stage before it, and an output for each joint value.
bool has_valid_widths(const StageModel &model, size_t stage, size_t width) {
    const size_t joint = model.joint_width();
    const size_t mix_outputs = model.mix_weights().outputs;
    if (joint == 0 || joint > width || joint % kernels::kPanelWidth != 0) {
        return false;
    }
    return mix_outputs == 0 || (stage > 0 && mix_outputs >= joint && mix_outputs % kernels::kPanelWidth == 0);
}

bool is_permutation(const StageModel &model, size_t width) {
    std::vector<bool> is_taken(width);
    for (size_t column = 0; column < width; column += kOrderGroup) {
        const size_t place = model.column_in_heads(column);
        if (place >= width || is_taken[place]) {
            return false;
        }
        is_taken[place] = true;
    }
    return true;
}

bool has_valid_stages(const Profile &profile) {
    if (profile.stages.size() != profile.geometry.n_stages()) {
        return false;
    }
    size_t previous_summary_width = 0;
    for (size_t stage = 0; stage < profile.stages.size(); ++stage) {
        const StageModel &model = profile.stages[stage];
        const PartSizes sizes = expected_sizes(profile, stage, previous_summary_width);
        for (size_t part = 0; part < sizes.size(); ++part) {
            if (model.parts[part].size != sizes[part]) {
                return false;
            }
        }
        const size_t width = profile.geometry.slice(stage).width();
        if (!has_valid_widths(model, stage, width) || !is_permutation(model, width)) {
            return false;
        }
        previous_summary_width = model.summary_width();
    }
    return true;
}

bool is_valid_fidelity(const Fidelity &fidelity) {
    // Real values are near 1 or below it. This also refuses NaN.
    const auto in_range = [](float value) { return value >= 0 && value < 1e6F; };
    return in_range(fidelity.floor) && in_range(fidelity.gain) && in_range(fidelity.power) &&
           in_range(fidelity.high_step) && in_range(fidelity.compact_step);
}

} // namespace

kernels::WeightsI7 StageModel::mix_weights() const {
    const size_t n_outputs = parts[mix_scale].size / sizeof(float);
    const size_t n_inputs = n_outputs > 0 ? parts[mix].size / n_outputs : 0;
    return {bytes(mix), n_inputs, n_outputs, device};
}

kernels::WeightsI7 StageModel::direct_weights() const {
    return {bytes(direct_mix), summary_width(), parts[direct_scale].size / sizeof(float), device};
}

kernels::WeightsI8 StageModel::axis_weights() const { return {bytes(axes), joint_width(), joint_width(), device}; }

kernels::WeightsI8 StageModel::basis_weights(const Slice &slice, size_t part) const {
    const size_t size = slice.part_size(part);
    return {bytes(basis) + basis_offset(slice, part), size, size, device};
}

float Fidelity::step_for(double kl) const {
    constexpr double kMinStep = 0.02; // about the precision of the 8-bit maps
    constexpr double kMaxStep = 1e3;  // far past the step at which every residual is zero

    const double step = std::pow((kl - floor) / gain, 1 / power);
    if (std::isnan(step) || step < kMinStep) {
        fail(KVSEQ_ERR_PROFILE, "a KL of ", kl, " is not above this model's noise floor, ", std::setprecision(2), floor,
             ": ask for a higher KL, or use the lossless level");
    }
    return static_cast<float>(std::min(step, kMaxStep));
}

size_t Profile::summary_width() const {
    size_t max_width = 0;
    for (const StageModel &stage : stages) {
        max_width = std::max(max_width, stage.summary_width());
    }
    return max_width;
}

void Profile::check() const {
    require_valid(n_sinks <= kSinkTokens && has_valid_stages(*this) && is_valid_fidelity(fidelity),
                  "a profile's parts do not fit together");
}

} // namespace kvseq::codec
