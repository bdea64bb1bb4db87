// One prompt on its way into a sequence: the policy behind kvseq_advance() and kvseq_save().
#pragma once

#include "base/clock.h"
#include "cache/edit.h"
#include "session/cached_sequence.h"
#include "session/lookup.h"

namespace kvseq {

class Request {
  public:
    struct Start {
        Prompt prompt;
        size_t n_held = 0;           // how many of its tokens the target's sequence holds already
        size_t n_before_edit = kAll; // as the sequence's last request left it
        size_t n_from_store = 0;     // likewise
        bool reuse_edits = false;
    };
    static constexpr size_t kAll = SIZE_MAX;

    // Removes from the sequences all that follows the tokens that can be kept.
    Request(SessionServices &services, CachedSequence target, std::optional<CachedSequence> draft_model, Start start);

    // kvseq.h describes these two.
    kvseq_step advance(size_t n_held, double seconds);
    void save(const Tokens &tokens);

    // The KV after this many tokens is approximate, since it was reused after an edit. kAll if none is.
    size_t n_before_edit() const { return n_before_edit_; }
    // The KV after this many tokens is the host's own. That before may have been restored, by any request.
    size_t n_from_store() const { return n_from_store_; }
    // How many of the prompt's tokens were held or restored, and so are not new.
    size_t n_known() const { return n_after_restore_; }

  private:
    // They come in this order, and each is skipped if it has nothing to do. Only `splice_edit` comes later: it
    // interrupts `prefill` when that reaches the end of an edit's margin, and is followed by `catch_up_draft`. A
    // restore that meets a bad record goes back to `look_up_target`.
    enum class Phase : uint8_t {
        look_up_target,
        restore_target,
        look_up_draft,
        restore_draft,
        look_up_edit,
        splice_edit,
        catch_up_draft,
        prefill, // the host evaluates tokens, and stops wherever `stops_` says
    };

    // Each of these does a phase's work, and returns the next phase; or the same one, if the deadline came first.
    Phase run_phase(const Deadline &deadline);
    Phase look_up_target(const Deadline &deadline);
    Phase restore_target(const Deadline &deadline);
    Phase look_up_draft(const Deadline &deadline);
    Phase restore_draft(const Deadline &deadline);
    Phase look_up_edit(const Deadline &deadline);
    Phase splice_edit(const Deadline &deadline);
    Phase catch_up_draft(const Deadline &deadline);

    void keep_at_most(size_t n_tokens);
    void start_target_lookup();
    bool decide_to_restore();
    void start_target_restore(const Deadline &deadline);
    void start_restore(const CachedSequence &sequence, RestoreSource source);
    bool step_restore(const Deadline &deadline);
    void learn_from_restore();
    Phase finish_target();
    Phase handle_stop(const Deadline &deadline);
    void take_checkpoint(CachedSequence &sequence, const Deadline &deadline);
    void recover_from_failure();
    void save_sequence(CachedSequence &sequence, const Tokens &tokens, const Deadline &deadline);

    const CacheOptions &options() const { return target_.cache->resources().options; }
    bool needs_checkpoints() const;
    bool may_reuse_edit() const;
    bool draft_reads_target() const { return draft_ && draft_->reads_target; }
    double save_wait_seconds(size_t n_tokens) const;

    SessionServices &services_;
    CachedSequence target_;
    std::optional<CachedSequence> draft_;
    const Prompt prompt_;
    const bool reuse_edits_;

    // Counts of the prompt's tokens in the target's sequence.
    size_t n_held_ = 0;
    size_t n_at_start_ = 0;
    size_t n_after_restore_ = 0;
    size_t n_before_edit_;
    size_t n_from_store_;

    Phase phase_ = Phase::look_up_target;
    std::optional<Lookup> lookup_;
    Lookup::Result found_; // for the target
    std::optional<Restore> restore_;
    int n_restores_ = 0;
    double restore_seconds_ = 0;
    bool needs_room_ = false;
    std::optional<TimedRead<std::optional<Edit>>> edit_lookup_;
    std::optional<Edit> edit_;
    std::set<size_t> stops_; // where the host must call advance() again: for a checkpoint, or to splice an edit
};

} // namespace kvseq
