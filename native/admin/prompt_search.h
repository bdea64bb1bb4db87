// Relates a prompt's text to what is stored, without loading the model's weights.
#pragma once

#include "engine/prompt.h"
#include "engine/tokenizer.h"
#include "model/identity.h"

namespace kvseq {

struct IdentifiedPrompt {
    std::shared_ptr<const Tokenizer> tokenizer;
    ModelFacts facts;
    Prompt prompt;
    Identity identity; // of the context that `kvseq warm` would make for it
};

// Throws KVSEQ_ERR_ARGUMENT for a text that is empty, or longer than any host's context.
IdentifiedPrompt identify_prompt(const Settings &settings, const std::string &text,
                                 const TokenizerLoader &load_tokenizer);

struct StoredRoot {
    Digest id;
    // The parts in which its identity is not the prompt's, each with its "stored" and its "requested" value.
    Json differences;
    bool needs_checkpoints = false;
};

// Every root of exact KV, compared with an identity. The others hold pieces of prompts, and never serve as a prefix.
std::vector<StoredRoot> stored_roots(const store::Store &store, const Identity &identity);

// The paths that hold all of the prompt under its identity: one for each root and level that has it, the best first.
// None of them needs any of `hidden_profiles`.
std::vector<store::Match> paths_holding(const store::Store &store, const IdentifiedPrompt &named,
                                        const std::set<Digest> &hidden_profiles = {});

} // namespace kvseq
