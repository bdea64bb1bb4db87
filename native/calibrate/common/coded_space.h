// Chooses the space in which each layer is coded: its mean, each head's basis, which values are joint, and the
// regression that foresees a token's importance there.
#pragma once

#include "calibrate/common/samples.h"
#include "calibrate/common/sensitivity.h"
#include "codec/common/profile_dims.h"

namespace kvseq::calibrate {

struct CodedSpace {
    size_t joint_width = 0;
    // How much each row of the samples counts in a fit: more if its step is fine, and nothing if it is a sink.
    std::vector<float> weights;
};

// Sets the mean, basis, basis_scale, order and importance of every stage of the profile, whose stages are layers.
//
// The scale is such that a step of 1 costs a KL of about `kl_per_value` for each value of a token.
std::vector<CodedSpace> fit_coded_spaces(codec::Profile &profile, const codec::ProfileDims &dims,
                                         const Sensitivity &sensitivity, double kl_per_value, const Samples &samples,
                                         Pool &pool);

// Returns a stage's vectors in that space. The rows of sinks are zero.
Matrix read_coded(const codec::Profile &profile, size_t stage, const Samples &samples, Pool &pool);

} // namespace kvseq::calibrate
