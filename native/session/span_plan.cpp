#include "session/span_plan.h"

namespace kvseq {
namespace {

// The prompt's last tokens are always evaluated, so that they read all that has changed.
constexpr size_t kTailTokens = 16;

// An exact prompt is made approximate only if that spares this many tokens, and this share of those left to evaluate.
constexpr size_t kMinReusedTokens = 64;
constexpr double kMinReusedShare = 0.25;

// A piece holds what a chat has computed on approximate KV since it was last exact. The chat is refreshed once that is
// this many times its present length, which only one that drops its old messages ever comes to.
constexpr size_t kMaxTurnovers = 4;

// Runs on another thread.
SpanPlan plan_spans(const SpanSources &sources, const Tokens &prompt, size_t n_held, bool is_exact) {
    SpanPlan plan;
    if (!sources.exact->encode_params().profile && !sources.exact->format().attention->shape.is_unquantized()) {
        return plan; // Its keys cannot be moved.
    }
    size_t n_reused = 0;
    // A span starts only at a stop, where every host has its sequence's state at hand.
    for (Span &span : find_spans(sources, prompt, {n_held + 1, prompt.size() - kTailTokens}, kMarginTokens)) {
        if (span.cache == sources.approximate && span.tokens.size() > kMaxTurnovers * prompt.size()) {
            return {{}, /*is_due_for_refresh=*/true};
        }
        n_reused += span.range.size();
        plan.spans.push_back(std::move(span));
    }
    const auto n_missing = static_cast<double>(prompt.size() - n_held);
    const bool is_worth_it =
        n_reused >= kMinReusedTokens && static_cast<double>(n_reused) >= kMinReusedShare * n_missing;
    return is_worth_it || !is_exact ? plan : SpanPlan();
}

} // namespace

bool SpanPlanner::has_room(const Prompt &prompt, size_t n_held) {
    return prompt.size() >= n_held + kMinReusedTokens + kTailTokens;
}

SpanPlanner::SpanPlanner(SessionServices &services, SpanSources sources, const Prompt &prompt, size_t n_held,
                         bool is_exact)
    : services_(services), sources_(std::move(sources)), prompt_(prompt.tokens), n_held_(n_held), is_exact_(is_exact),
      timeout_(services.costs.read_timeout(prompt.size() - n_held)), save_timeout_(timeout_) {}

std::optional<SpanPlan> SpanPlanner::step(const Deadline &deadline) {
    if (!read_) {
        // The last turn's save may have most of this prompt.
        const bool can_wait = !sources_.exact->store().lock().is_stuck();
        for (const PrefixCache *cache : {sources_.exact.get(), sources_.approximate.get()}) {
            const double seconds = can_wait ? std::min(deadline.left(), save_timeout_.left()) : 0;
            if (!services_.saves.wait_until_written(cache, seconds) && can_wait && !save_timeout_.has_passed()) {
                return std::nullopt;
            }
        }
        read_.emplace(services_.reads, timeout_,
                      [sources = sources_, prompt = prompt_, n_held = n_held_, is_exact = is_exact_] {
                          return plan_spans(sources, prompt, n_held, is_exact);
                      });
    }
    if (!read_->wait(deadline)) {
        return std::nullopt;
    }
    return read_->get();
}

} // namespace kvseq
