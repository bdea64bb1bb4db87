#include "calibrate/plan.h"

#include "calibrate/common/fit.h"
#include "calibrate/common/sensitivity.h"
#include "calibrate/common/steps.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

constexpr size_t kMinDocumentPrefix = 256;
constexpr size_t kMaxDocumentPrefix = 2048;

constexpr size_t kMaxHeldOut = 5;

// Sampling is quicker with more passages at once. Their caches may take this much memory, or what fitting takes anyway.
constexpr size_t kMaxStreams = 32;
constexpr uint64_t kSamplingBytes = 1'600'000'000;

} // namespace

size_t choose_prefix_length(size_t n_ctx) {
    constexpr size_t kMinContext = kMinDocumentPrefix + kTailTokens;
    if (n_ctx < kMinContext) {
        fail(KVSEQ_ERR_ARGUMENT, "calibrating needs a context of at least ", kMinContext, " tokens, not ", n_ctx);
    }
    return std::min(kMaxDocumentPrefix, n_ctx - kTailTokens);
}

Plan::Plan(const LlamaModel &model, CacheGeometries caches, size_t n_prefix, const CalibrationOptions &options,
           bool is_adopting)
    : caches_(std::move(caches)), n_weights_(libllama().llama_model_n_params(model.get())),
      n_vocabulary_(libllama().llama_vocab_n_tokens(model.vocabulary())),
      n_stream_values_(static_cast<uint64_t>(libllama().llama_model_n_embd(model.get())) *
                       libllama().llama_model_n_layer(model.get())),
      n_prefix_(n_prefix) {
    const size_t n_tokens = options.n_tokens != 0 ? options.n_tokens : kDefaultFittedTokens;
    const size_t n_documents = ceil_div(n_tokens, n_prefix);
    corpus_.n_fitted = is_adopting ? 0 : n_documents;
    // Three more documents are held out for every five that were asked for.
    corpus_.n_held_out = std::min(ceil_div(3 * n_documents, 5), kMaxHeldOut);
    corpus_.n_tokens = n_prefix + kNextTokens;
    corpus_.seed = options.seed;
    corpus_.n_streams =
        std::clamp<uint64_t>(std::max(kSamplingBytes, fitting_bytes()) / stream_bytes(), 1, kMaxStreams);
}

double Plan::max_step_share() const { return corpus_.n_fitted == 0 ? 1 : step_share_for(corpus_.n_fitted * n_prefix_); }

const codec::Geometry &Plan::geometry(FitKind kind) const {
    return kind == FitKind::window ? caches_.window : caches_.full;
}

codec::ProfileDims Plan::dims(FitKind kind) const {
    const codec::Geometry &cache = geometry(kind);
    if (kind == FitKind::with_draft) {
        return codec::ProfileDims::for_model(cache, n_weights_, caches_.draft_kv.max_stage_width());
    }
    // The full cache and the window share one profile, in proportion to their values.
    const double share = static_cast<double>(cache.n_values()) / static_cast<double>(caches_.values_per_token());
    return codec::ProfileDims::for_model(cache, n_weights_, /*draft_width=*/0, share);
}

double Plan::writing_cost() const {
    return kSamplingCost * static_cast<double>(corpus_.n_documents() * corpus_.n_tokens);
}

double Plan::prefill_cost() const { return static_cast<double>(corpus_.n_documents() * n_prefix_); }

double Plan::sensitivity_cost() const {
    return kGradientCost * static_cast<double>(kTailsPerDocument * corpus_.n_fitted);
}

double Plan::fitting_cost_per_token(FitKind kind) const { return fitting_cost(dims(kind), geometry(kind), n_weights_); }

double Plan::fit_cost(FitKind kind) const {
    return sensitivity_cost() + fitting_cost_per_token(kind) * static_cast<double>(corpus_.n_fitted * n_prefix_);
}

double Plan::total_cost() const {
    const double measuring = steps_cost(corpus_.n_held_out, n_prefix_);
    double cost = writing_cost() + prefill_cost() + fit_cost(FitKind::full) + measuring;
    if (caches_.has_window()) {
        cost += fit_cost(FitKind::window);
    }
    if (caches_.has_draft_kv()) {
        cost += fit_cost(FitKind::with_draft) + measuring;
    }
    return cost;
}

// Returns the size of the cache in which one passage is sampled.
uint64_t Plan::stream_bytes() const {
    // A passage may have one token more than its share of a document, and a BOS token.
    const size_t max_length = corpus_.n_tokens / kPassagesPerDocument + 2;
    return caches_.bytes_per_token() * round_up(max_length, kCellPadding);
}

uint64_t Plan::profile_bytes() const {
    return dims(FitKind::full).profile_bytes(caches_.full) + dims(FitKind::window).profile_bytes(caches_.window);
}

uint64_t Plan::fitting_bytes() const {
    return calibrate::fitting_bytes(dims(FitKind::full), caches_.full, corpus_.n_fitted * n_prefix_);
}

uint64_t Plan::memory_bytes() const {
    const uint64_t sampling = corpus_.n_streams * stream_bytes();

    // Measuring holds a few copies of one state, each trial's distributions, and llama.cpp's own buffers of logits.
    constexpr uint64_t kStateCopies = 4;
    constexpr uint64_t kLogitBuffers = 2;
    const uint64_t state_bytes = n_prefix_ * caches_.bytes_per_token();
    const uint64_t logit_bytes = sizeof(float) * n_vocabulary_ * kTailTokens;
    const uint64_t measuring = kStateCopies * state_bytes + (corpus_.n_held_out + kLogitBuffers) * logit_bytes;

    const uint64_t differentiating =
        activation_bytes(n_stream_values_) + state_bytes + (kLogitBuffers + 2) * logit_bytes;

    return std::max({sampling, fitting_bytes(), measuring, differentiating}) + profile_bytes();
}

uint64_t Plan::disk_bytes() const {
    const uint64_t states = corpus_.n_documents() * n_prefix_ * caches_.bytes_per_token();
    // The profile is counted twice, as a margin.
    const uint64_t bytes = states + 2 * profile_bytes();
    // A draft model's states and the second profile are taken to need as much again.
    return caches_.has_draft_kv() ? 2 * bytes : bytes;
}

} // namespace kvseq::calibrate
