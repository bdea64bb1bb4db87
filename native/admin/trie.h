// The shape of the tries, which `kvseq dashboard` draws.
#pragma once

#include "base/files.h"
#include "base/json.h"
#include "store/store.h"

namespace kvseq {

// Reports three lists, whose items name each other by index:
//
//   roots     "model", "approximate", and the digest of its "namespace" or null.
//   branches  Each is a run of tokens that no entry leaves or ends within. It has the "parent" branch before it or
//   null,
//             the positions "begin" and "end", how many "hot_tokens" of it are raw, and the start of its "text".
//   entries   As in list_entries(), each with its "root" and its last "branch".
Json report_trie(const store::Store &store, const Path &model_file);

} // namespace kvseq
