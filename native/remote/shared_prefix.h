// Searches the shared store for the longest prefix of a prompt. store/manifest.h says how its objects are named.
#pragma once

#include "model/identity.h"
#include "remote/transfer.h"
#include "store/manifest.h"

namespace kvseq {

// What the shared store can restore of a prompt.
struct SharedPrefix {
    uint32_t length = 0;
    std::vector<store::Manifest::Item> items; // its chunks, and then its checkpoint if it has one
    bool has_checkpoint = false;
    Json fingerprint; // of the machine that published it
};

struct SharedPrefixQuery {
    const Identity &identity;
    const Tokens &prompt;
    Level worst;
    size_t n_known = 0; // tokens that need no fetching
    // These two are known only if the model is loaded. Without them, whatever was published is taken.
    const Json *fingerprint = nullptr;
    bool needs_checkpoint = false;
};

// Throws KVSEQ_ERR_IO, or KVSEQ_ERR_FORMAT for a damaged manifest.
SharedPrefix find_shared_prefix(Transfer &transfer, const SharedPrefixQuery &query);

} // namespace kvseq
