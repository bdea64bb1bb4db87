// A calibration can adopt the maps of a profile that was fitted for another form of the same model, such as another
// quantization of its weights. It then only measures new steps, which is far quicker than fitting.
#pragma once

#include "model/facts.h"
#include "model/profile_file.h"
#include "options/settings.h"

namespace kvseq::calibrate {

// Returns the profile that the settings name, and throws KVSEQ_ERR_PROFILE if that does not suit `geometry`.
//
// If they name none, this looks for an installed profile of a model with the same name and geometry. It does so only if
// `key` has no profile yet, and the settings ask for no particular fit. Otherwise it returns null.
ProfilePointer find_profile_to_adopt(const Settings &settings, const ModelFacts &facts, const codec::Geometry &geometry,
                                     const Digest &key);

} // namespace kvseq::calibrate
