// Fits a profile's maps, stage by stage. Each stage is fitted to what the codec itself reconstructs of the stages
// before it, since that is all that a decoder will have.
#pragma once

#include "base/progress.h"
#include "calibrate/common/sensitivity.h"
#include "codec/common/profile.h"
#include "codec/common/profile_dims.h"

#include <vector>

namespace kvseq::calibrate {

using codec::ProfileDims;

// The time that fitting takes for each token, as a multiple of prefilling it with a model of that many weights.
double fitting_cost(const ProfileDims &dims, const codec::Geometry &geometry, uint64_t n_weights);

// The memory that fitting on that many tokens takes.
uint64_t fitting_bytes(const ProfileDims &dims, const codec::Geometry &geometry, size_t n_tokens);

// Returns a profile of the newest version, which lacks only its names and its fidelity.
//
// The documents are all of one length. `draft_geometry` is that of their draft model's KV, if they have any.
// A step of 1 will cost a KL of about `kl_per_value` for each value of a token.
// `progress` advances by `token_cost`, which is fitting_cost(), for each of their tokens.
// If `kept_stages` is not null, each stage is kept there once it is fitted, and is not fitted again.
codec::Profile fit_profile(codec::Geometry geometry, const codec::Geometry &draft_geometry, const ProfileDims &dims,
                           const Sensitivity &sensitivity, double kl_per_value, const std::vector<Document> &documents,
                           double token_cost, Pool &pool, Progress &progress, const Workspace *kept_stages = nullptr);

} // namespace kvseq::calibrate
