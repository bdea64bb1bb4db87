// One of the texts that a calibration works on.
#pragma once

#include "calibrate/workspace.h"
#include "codec/common/side_information.h"

#include <optional>

namespace kvseq::calibrate {

// A text, and the state that prefilling its prefix gave.
struct Document {
    Tokens tokens; // the prefix, and at least kNextTokens more
    std::unique_ptr<MappedFile> state;
    state::Kv kv; // points into `state`
    // The draft model's state for the same prefix and its KV, if the profile is to predict from a draft model.
    std::unique_ptr<MappedFile> draft_state;
    std::optional<codec::SideInformation> draft;
};

} // namespace kvseq::calibrate
