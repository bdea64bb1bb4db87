// `kvseq cache list`.
#pragma once

#include "base/json.h"
#include "engine/tokenizer.h"
#include "options/store_options.h"

namespace kvseq {

// An entry's text is shown if its vocabulary can be loaded: from the file of `model`, or from where the entry's model
// was when it was stored.
Json list_entries(const StoreOptions &options, const ModelOptions &model, const TokenizerLoader &load_tokenizer);

// The start of a record's id, by which reports name an entry.
std::string short_id(const Digest &id);

// The information in a prefix that has this probability in the trie: how surprising it is that two prompts agree so
// far.
double prefix_bits(double probability);

} // namespace kvseq
