// Fits a profile's maps, stage by stage, on what the codec itself reconstructs of the stages before.
#pragma once

#include "calibrate/sensitivity.h"
#include "codec/common/profile_dims.h"

namespace kvseq::calibrate {

using codec::ProfileDims;

// What fitting on a token costs beside prefilling it, for a model of that many weights.
double fitting_cost(const ProfileDims &dims, const codec::Geometry &geometry, uint64_t n_weights);

// `token_cost` is fitting_cost(). The result lacks its names and its fidelity.
// `draft` is the geometry of the documents' drafts, if they have any.
codec::Profile fit_profile(codec::Geometry geometry, const codec::Geometry &draft, const ProfileDims &dims,
                           const Sensitivity &sensitivity, const std::vector<Document> &documents, double token_cost,
                           Pool &pool, Progress &progress);

} // namespace kvseq::calibrate
