#include "codec/common/profile.h"

#include "codec/common/side_information.h"

#include <cmath>
#include <iomanip>

namespace kvseq::codec {

kernels::WeightsI7 StageModel::mix_weights() const {
    const size_t outputs = parts[mix_scale].size / sizeof(float);
    return {bytes(mix), outputs ? parts[mix].size / outputs : 0, outputs, device};
}

kernels::WeightsI8 StageModel::basis_weights(const Slice &slice, size_t part) const {
    const size_t n_k = std::min<size_t>(part, slice.n_heads), size = slice.part_size(part);
    return {bytes(basis) + n_k * slice.head_k * slice.head_k + (part - n_k) * slice.head_v * slice.head_v, size, size,
            device};
}

float Fidelity::step_for(double kl) const {
    const double step = std::pow((kl - floor) / gain, 1 / power);
    constexpr double kFinest = 0.02; // about the precision of the 8-bit maps
    if (!(step >= kFinest)) {
        fail(KVSEQ_ERR_PROFILE, "a KL of ", kl, " is not above this model's noise floor, ", std::setprecision(2), floor,
             ": ask for more, or use the lossless level");
    }
    return static_cast<float>(std::min(step, 1e3));
}

size_t Profile::summary_width() const {
    size_t widest = geometry.widest();
    for (const StageModel &stage : stages) {
        widest = std::max(widest, stage.mix_weights().outputs);
    }
    return widest;
}

void Profile::check() const {
    bool sound = stages.size() == geometry.n_stages() && n_sinks <= kSinkTokens;
    size_t handed = 0;
    for (size_t s = 0; sound && s < stages.size(); ++s) {
        const Slice slice = geometry.slice(s);
        const StageModel &stage = stages[s];
        const size_t width = slice.width(), outputs = stage.mix_weights().outputs;
        const size_t heads = size_t{slice.n_heads} * (slice.head_k * slice.head_k + slice.head_v * slice.head_v);
        const size_t drafted = draft.layers.empty() ? 0 : draft_slice(geometry, draft, s).width();
        const std::array<size_t, StageModel::n_parts> sizes{4 * width,
                                                            heads,
                                                            4 * width,
                                                            outputs * handed,
                                                            4 * outputs,
                                                            width * width,
                                                            4 * width,
                                                            kMatchKinds * kTaps * width,
                                                            8 * drafted,
                                                            drafted * width,
                                                            drafted ? 4 * width : 0};
        for (size_t part = 0; part < sizes.size(); ++part) {
            sound &= stage.parts[part].size == sizes[part];
        }
        sound &= outputs % 16 == 0 && (outputs == 0 || (s > 0 && outputs >= width));
        handed = std::max(width, outputs);
    }
    for (const float value :
         {fidelity.floor, fidelity.gain, fidelity.power, fidelity.high_step, fidelity.compact_step}) {
        sound &= value >= 0 && value < 1e6F;
    }
    require_sound(sound, "a profile's parts do not fit together");
}

} // namespace kvseq::codec
