// The text to calibrate on. The model writes it, so that no corpus has to be shipped or downloaded.
#pragma once

#include "base/progress.h"
#include "calibrate/common/workspace.h"
#include "llama/model.h"

namespace kvseq::calibrate {

// What sampling one token costs.
constexpr double kSamplingCost = 1.35;

// A document is this many short passages of one genre, joined, because sampling slows down as a context grows.
constexpr size_t kPassagesPerDocument = 4;

// llama.cpp gives each sequence a multiple of this many cells.
constexpr size_t kCellPadding = 256;

struct CorpusPlan {
    size_t n_held_out = 0; // documents on which fidelity is measured; they come first
    size_t n_fitted = 0;   // documents on which the profile is fitted
    size_t n_tokens = 0;   // in each document, at least
    uint32_t seed = 0;
    size_t n_streams = 1; // passages that may be sampled at once

    size_t n_documents() const { return n_held_out + n_fitted; }
};

// Returns the plan's documents. `user_text` may be empty. It fills up to two thirds of the documents, both held-out
// and fitted ones, and the model writes the remainder. Sampled passages are kept in the workspace.
std::vector<Tokens> write_corpus(const LlamaModel &model, const CorpusPlan &plan, const Tokens &user_text,
                                 const Workspace &workspace, Progress &progress);

} // namespace kvseq::calibrate
