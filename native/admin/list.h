// `kvseq cache list`.
#pragma once

#include "admin/stored_text.h"
#include "store/branches.h"
#include "store/inventory.h"

namespace kvseq {

// An entry's text is shown if its model is at `model_file`, or where it was when the entry was stored.
Json list_entries(const store::Store &store, const Path &model_file);

// The whole "text" of one entry, or null on the same condition.
Json report_text(const store::Store &store, const Path &model_file, const store::Row &entry);

// Makes the objects that a list holds.
class EntryDescriber {
  public:
    EntryDescriber(const store::Store &store, const Path &model_file)
        : models(store, model_file), tokens(store), probabilities_(store), heat_of_one_visit_(store.config().heat()) {}

    Json describe(const store::Entry &entry);

    RootModels models;
    StoredTokens tokens;

  private:
    const store::Probabilities probabilities_;
    const double heat_of_one_visit_;
};

// The start of a record's id, by which reports name an entry.
std::string short_id(const Digest &id);

// The information in a prefix that has this probability in the trie: how surprising it is that two prompts agree so
// far.
double prefix_bits(double probability);

} // namespace kvseq
