// Finds the two texts behind a miss in the request log. The log holds no text, so both come from the trie.
#pragma once

#include "base/files.h"
#include "base/json.h"
#include "store/store.h"

#include <vector>

namespace kvseq {

// Reports on the last of `requests` that has this "branch", around its "position":
//
//   before          the text that the request shares with the stored prompt.
//   prompt, stored  how each of them goes on, or null if the store does not have that one.
//   alternatives    in how many ways earlier prompts go on from there. "stored" is the most like the request.
//
// If there is no text to show, the report only names the "missing" thing: the "prefix", or the "model" file.
Json compare_with_stored(const store::Store &store, const Path &model_file, const std::vector<Json> &requests,
                         const std::string &branch);

} // namespace kvseq
