// One prompt on its way into a sequence: the policy behind kvseq_advance() and kvseq_save(). request.cpp runs the
// phases and restores the stored prefix, and each request_*.cpp has one of the other jobs.
#pragma once

#include "base/clock.h"
#include "session/cached_sequence.h"
#include "session/lookup.h"
#include "session/span_plan.h"

namespace kvseq {

class Request {
  public:
    struct Start {
        Prompt prompt;
        size_t n_held = 0;       // how many of its tokens the target's sequence holds already
        size_t n_exact = kAll;   // as the sequence's last request left it
        size_t n_from_store = 0; // likewise
        // Where approximate KV is stored, if the request accepts that. Otherwise null.
        std::shared_ptr<const PrefixCache> approximate_cache;
    };
    static constexpr size_t kAll = SIZE_MAX;

    // Removes from the sequences all that follows the tokens that can be kept.
    Request(SessionServices &services, CachedSequence target, std::optional<CachedSequence> draft_model, Start start);
    Request(const Request &) = delete;
    Request &operator=(const Request &) = delete;

    // kvseq.h describes these three. save_progress() returns whether it queued a save.
    kvseq_step advance(size_t n_held, double seconds);
    bool save_progress(size_t n_held);
    void save(const Tokens &tokens);

    // Whether it has restored all that it will before the host starts to evaluate.
    bool is_prefilling() const { return phase_ == Phase::prefill; }
    const Outcome &outcome() const { return outcome_; }
    // The KV after this many tokens is approximate. kAll if none is.
    size_t n_exact() const { return n_exact_; }
    // The KV after this many tokens is the host's own. That before may have been restored, by any request.
    size_t n_from_store() const { return n_from_store_; }
    // How many of the prompt's tokens were held, restored or copied, and so are not new.
    size_t n_known() const { return n_known_; }

  private:
    // They come in this order, and each is skipped if it has nothing to do. Only `splice_span` comes later: it
    // interrupts `prefill` when that reaches a span, and is followed by `catch_up_draft`. A restore that meets a bad
    // record goes back to `look_up_target`, and so does a wait for a copy that does not come.
    enum class Phase : uint8_t {
        look_up_target,
        restore_target,
        await_copy, // of a prefix that another request is prefilling
        restore_copy,
        look_up_draft,
        restore_draft,
        plan_spans,
        splice_span,
        catch_up_draft,
        prefill, // the host evaluates tokens, and stops wherever next_stop() says
    };

    // Each of these does a phase's work, and returns the next phase; or the same one, if the deadline came first.
    Phase run_phase(const Deadline &deadline);
    Phase look_up_target(const Deadline &deadline);
    Phase restore_target(const Deadline &deadline);
    Phase await_copy(const Deadline &deadline);
    Phase restore_copy(const Deadline &deadline);
    Phase look_up_draft(const Deadline &deadline);
    Phase restore_draft(const Deadline &deadline);
    Phase plan_spans(const Deadline &deadline);
    Phase splice_span(const Deadline &deadline);
    Phase catch_up_draft(const Deadline &deadline);

    void keep_at_most(size_t n_tokens);
    Tokens restorable_tokens() const;
    void start_target_lookup();
    bool decide_to_restore();
    void start_target_restore(const Deadline &deadline);
    void start_restore(const CachedSequence &sequence, RestoreSource source);
    bool step_restore(const Deadline &deadline);
    void count_restore();
    void learn_from_restore();
    void order_copy(size_t n_held, const Deadline &deadline);
    bool has_copy_of(size_t n_tokens) const;
    Phase ask_for_copy(const Deadline &deadline);
    Phase finish_target();
    const char *reason_for_prefill() const;
    Phase start_splice();
    size_t next_stop() const;
    Phase handle_stop(const Deadline &deadline);
    void take_checkpoint(CachedSequence &sequence, const Deadline &deadline);
    void recover_from_failure();
    void save_exact(const Tokens &tokens, bool is_progress);
    void save_sequence(CachedSequence &sequence, const Tokens &tokens, const Deadline &deadline,
                       bool is_progress = false);

    const CacheOptions &options() const { return target_.cache->resources().options; }
    bool needs_checkpoints() const;
    bool may_reuse_spans() const;
    bool draft_can_catch_up() const;
    bool draft_reads_target() const { return draft_ && draft_->reads_target; }
    double save_wait_seconds(size_t n_tokens) const;

    SessionServices &services_;
    CachedSequence target_;
    std::optional<CachedSequence> draft_;
    const Prompt prompt_;
    const std::shared_ptr<const PrefixCache> approximate_cache_;
    Outcome outcome_;

    // Counts of the prompt's tokens in the target's sequence.
    size_t n_held_ = 0;
    size_t n_at_start_ = 0;
    size_t n_known_ = 0;
    size_t n_saved_ = 0; // the known ones, and then those that save_progress() has queued
    size_t n_exact_;
    size_t n_from_store_;

    Phase phase_ = Phase::look_up_target;
    std::optional<Lookup> lookup_;
    Lookup::Result found_; // for the target
    std::optional<Restore> restore_;
    int n_restores_ = 0;
    bool needs_room_ = false;
    bool may_pause_for_saves_ = true; // until a pause has not been enough
    std::set<size_t> checkpoint_stops_;

    std::shared_ptr<CopyOrder> order_;           // null unless it may still be given a copy
    std::shared_ptr<SharedPrefill> own_prefill_; // null unless other requests may be given copies

    std::optional<SpanPlanner> span_planner_;
    std::deque<Span> spans_; // those still to come
    // The approximate KV before this position is in the store: as spans, their margins, and runs too short to store.
    size_t n_in_pieces_ = 0;
};

} // namespace kvseq
