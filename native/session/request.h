// One prompt on its way into a sequence: the policy behind kvseq_advance() and kvseq_save().
#pragma once

#include "cache/drafter.h"
#include "cache/edit.h"
#include "cache/restore.h"
#include "cache/save.h"
#include "session/lookup.h"

namespace kvseq {

// A context, and the shelf that it uses for this request.
struct Track {
    Memory *memory = nullptr;
    std::shared_ptr<const PrefixCache> cache;
    bool reads_target = false;
    std::vector<Checkpoint> checkpoints; // they wait for the save, whose chunks they hang from
};

class Request {
  public:
    // `tracks` are the target's and perhaps a draft's. Of the `n_held` tokens, the first `n_exact` are exact.
    Request(Ledger &ledger, std::vector<Track> tracks, int32_t sequence, Tokens prompt, size_t n_held, size_t n_exact,
            bool reuse_edits);

    kvseq_step advance(size_t n_held, double seconds);
    void save(const Tokens &tokens);

    const std::shared_ptr<const PrefixCache> &cache() const { return tracks_[0].cache; }
    // SIZE_MAX unless an edit was reused.
    size_t n_exact() const { return n_exact_; }
    // Where the tokens start that the store did not supply.
    size_t n_old() const { return n_old_; }

    Pace pace;

  private:
    enum class Phase : uint8_t {
        find_target,
        restore_target,
        find_draft,
        restore_draft,
        find_edit,
        splice,
        catch_up,
        prefill
    };

    // Does the work of the present phase, and returns the next; or the same, if it must be called again.
    Phase step(const Deadline &deadline);
    Phase find_target(const Deadline &deadline);
    Phase restore_target(const Deadline &deadline);
    Phase find_draft(const Deadline &deadline);
    Phase restore_draft(const Deadline &deadline);
    Phase find_edit(const Deadline &deadline);
    Phase splice(const Deadline &deadline);
    Phase catch_up(const Deadline &deadline);
    bool is_restored(const Deadline &deadline);
    void recover();

    Lookup::Question question() const;
    bool worth_restoring(size_t n_stored);
    void visit(const CacheHit &found, std::map<std::string, double> add = {});
    void count_outcome();
    void plan_checkpoints();
    bool needs_checkpoints() const;
    void stop_here(const Deadline &deadline);
    double room_patience(size_t n_tokens) const;
    CacheHit stored_part(const Track &track, const Tokens &tokens, const Deadline &deadline);
    void save_track(Track &track, const Tokens &tokens, const Deadline &deadline);

    Ledger &ledger_;
    std::vector<Track> tracks_;
    const int32_t sequence_;
    const Tokens prompt_;
    const bool reuse_edits_;
    size_t n_ready_, n_exact_, n_first_held_, n_old_ = 0;
    Phase phase_ = Phase::find_target;
    bool needs_room_ = false;
    int n_restores_ = 0;
    double restore_seconds_ = 0;
    std::optional<Lookup> lookup_;
    std::optional<TimedRead<std::optional<Edit>>> edit_search_;
    CacheHit found_;
    size_t n_pending_ = 0; // of the prompt's tokens, in saves that the lookup may not have seen
    std::optional<Restore> restore_;
    std::set<size_t> stops_;
    std::optional<Edit> edit_;
};

} // namespace kvseq
