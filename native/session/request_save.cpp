// What a Request stores, and when.
#include "session/queue_save.h"
#include "session/request.h"

#include <utility>

namespace kvseq {
namespace {

constexpr size_t kMinProgressTokens = 512;
constexpr double kMaxPauseSeconds = 0.1;

} // namespace

bool Request::save_progress(size_t n_held) {
    if (phase_ != Phase::prefill || prompt_.empty() || options().level == Level::replay) {
        return false;
    }
    // This leaves the chunks and the checkpoints as one save of the whole prompt would.
    size_t n_tokens = std::min({n_held, target_.length(), prompt_.size() - 1, n_exact_});
    if (!needs_checkpoints()) {
        n_tokens -= n_tokens % codec::kChunkTokens;
    }
    n_tokens = outside_media(prompt_.tokens, n_tokens);
    // A copy of only the new tokens costs nothing extra. Any other is made at growing intervals, and one at a time.
    size_t interval = kMinProgressTokens;
    if (needs_checkpoints() || !target_.engine.has_ranged_access()) {
        interval = std::max({interval, (n_saved_ - n_known_) / 2, n_saved_ / 16});
    }
    if (n_tokens < n_saved_ + interval) {
        return false;
    }
    // A fast prefill on every core leaves the last save little of them. A short pause keeps that from falling behind.
    const double seconds = may_pause_for_saves_ && n_saved_ > n_known_ ? kMaxPauseSeconds : 0;
    if (!services_.saves.wait_until_written(target_.cache.get(), seconds)) {
        may_pause_for_saves_ = may_pause_for_saves_ && seconds == 0;
        if (!target_.engine.has_ranged_access()) {
            return false;
        }
    }
    save_exact(prompt_.prefix(n_tokens), /*is_progress=*/true);
    n_saved_ = n_tokens;
    return true;
}

void Request::save(const Tokens &tokens) {
    if (own_prefill_) {
        own_prefill_->limit(common_prefix(prompt_.tokens, tokens));
        own_prefill_->serve();
        own_prefill_.reset();
    }
    if (restore_ || tokens.empty()) {
        return;
    }
    if (tokens.size() <= n_exact_) {
        save_exact(tokens, /*is_progress=*/false);
        return;
    }
    // A changing header and its margin would be of no use to any later prompt.
    if (n_exact_ >= n_known_ + kMarginTokens + kMinSpanTokens) {
        save_exact(prefix_of(tokens, n_exact_), /*is_progress=*/false);
    }
    if (may_reuse_spans()) {
        queue_pieces(tokens, std::max(n_in_pieces_, n_exact_), target_, approximate_cache_, services_);
    }
}

void Request::save_exact(const Tokens &tokens, bool is_progress) {
    const Deadline unlimited(-1);
    // The draft model goes first, since the target's KV may be predicted from it.
    if (draft_) {
        save_sequence(*draft_, tokens, unlimited, is_progress);
    }
    save_sequence(target_, tokens, unlimited, is_progress);
}

void Request::save_sequence(CachedSequence &sequence, const Tokens &tokens, const Deadline &deadline,
                            bool is_progress) {
    Save save;
    if (sequence.engine.starts_at_zero(sequence.id)) {
        const size_t n_named = sequence.engine.positions(sequence.id).count_named(tokens);
        save.tokens = prefix_of(tokens, outside_media(tokens, std::min(n_named, sequence.length())));
    }
    const size_t n_of_prompt = common_prefix(prompt_.tokens, save.tokens);
    save.n_prompt = is_progress ? prompt_.size() : n_of_prompt;
    if (n_saved_ > n_known_) {
        save.first_new = n_known_;
    }
    save.message_ends = services_.message_ends;
    if (needs_checkpoints()) {
        save.last_user_end = services_.last_user_end(save.tokens);
    }
    for (Checkpoint &checkpoint : std::exchange(sequence.checkpoints, {})) {
        if (checkpoint.position <= n_of_prompt) {
            save.checkpoints.push_back(std::move(checkpoint));
        }
    }
    save.can_calibrate = !sequence.reads_target;
    if (options().predictor == Predictor::draft && draft_ && &sequence == &target_) {
        save.draft_cache = draft_->cache;
    }
    const auto wait_seconds = [&](size_t n_new) { return is_progress ? 0 : save_wait_seconds(n_new); };
    queue_save(std::move(save), sequence, services_, wait_seconds, deadline);
}

// How long to wait for earlier saves to free their memory, for the sake of that many tokens.
double Request::save_wait_seconds(size_t n_tokens) const {
    // A host with ranged access is the patched server, whose other requests would wait too, and gain nothing.
    if (target_.engine.has_ranged_access() || target_.cache->store().lock().is_stuck()) {
        return 0;
    }
    return services_.costs.prefill_seconds(n_tokens);
}

} // namespace kvseq
