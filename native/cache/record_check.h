// Whether a record's payload, which is opaque to the store, is what its kind should hold.
#pragma once

#include "base/json.h"
#include "model/profiles.h"

namespace kvseq {

// The payload of a root or a conversation. Throws if it is damaged.
Json json_in(const store::Record &record);

// Decodes a payload as far as that needs no model and no other record. If its profile cannot be had, the record
// counts as unreadable. The result borrows `profiles`.
store::Check record_check(Profiles &profiles);

} // namespace kvseq
