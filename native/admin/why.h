// Relates a prompt to what is stored, without loading the model's weights.
#pragma once

#include "cache/root.h"
#include "llama/model.h"

namespace kvseq {

class PromptSearch {
  public:
    PromptSearch(const Settings &settings, const std::string &prompt);

    // Why the prompt would hit or miss.
    Json explain() const;

    // The paths that hold all of it under the settings' identity, one for each level and root that has it.
    std::vector<store::Match> holders() const;

  private:
    struct Candidate {
        Digest root;
        Json differences;
        store::Match at_level, at_any;
        bool needs_checkpoint = false;
    };

    Tokens stored_continuation(const Candidate &candidate) const;

    Level level_;
    store::Store store_;
    LlamaModel vocabulary_;
    Tokens tokens_;
    std::vector<Candidate> candidates_;
};

} // namespace kvseq
