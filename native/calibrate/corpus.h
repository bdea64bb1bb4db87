// The text to calibrate on. The model writes it, so that no corpus is shipped or downloaded.
#pragma once

#include "calibrate/progress.h"
#include "calibrate/workspace.h"
#include "llama/model.h"

namespace kvseq::calibrate {

// What sampling a token costs beside prefilling one.
constexpr double kSamplingCost = 1.35;

struct CorpusPlan {
    size_t n_held = 0, n_fit = 0; // documents; those held out from fitting come first
    size_t n_tokens = 0;          // in each
    size_t n_streams = 1;         // sampled at once

    size_t n_documents() const { return n_held + n_fit; }
};

// The user's `own` text takes up to two thirds of the documents, of both kinds.
std::vector<Tokens> write_corpus(const LlamaModel &model, const CorpusPlan &plan, const Tokens &own,
                                 const Workspace &workspace, Progress &progress);

} // namespace kvseq::calibrate
