// Checks that a record's payload, which is opaque to the store, is what a record of its kind should hold.
#pragma once

#include "base/json.h"
#include "model/profiles.h"

namespace kvseq {

// The payload of a root or of a conversation. Throws KVSEQ_ERR_FORMAT if it is no JSON object.
Json json_payload(const store::Record &record);

// A store::PayloadCheck for a chunk, which only parses its payload's header.
void check_payload_header(const store::Record &record);

// A check that decodes a payload, as far as that needs no model and no other record. If the record's profile cannot
// be loaded, the record counts as unreadable, and so is never removed. The result borrows `profiles`.
store::PayloadCheck record_check(Profiles &profiles);

} // namespace kvseq
