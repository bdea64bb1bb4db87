// One of the texts that a calibration works on.
#pragma once

#include "codec/common/side_information.h"

#include <memory>
#include <optional>

namespace kvseq::calibrate {

// A state's bytes, wherever they are kept.
class StateBytes {
  public:
    virtual ~StateBytes() = default;
    virtual View view() const = 0;
    // Gives back the memory that reading them took, if they can be read again from the disk. The view stays valid.
    virtual void release() const {}
};

// A text, and the state that prefilling its prefix gave.
struct Document {
    Tokens tokens; // the prefix, and at least kNextTokens more
    std::unique_ptr<StateBytes> state;
    state::Kv kv; // points into `state`
    // The draft model's state for the same prefix and its KV, if the profile is to predict from a draft model.
    std::unique_ptr<StateBytes> draft_state;
    std::optional<codec::SideInformation> draft;
};

} // namespace kvseq::calibrate
