// One prompt on its way into a sequence: the policy behind kvseq_advance() and kvseq_save().
#pragma once

#include "host/drafter.h"
#include "host/edit.h"
#include "host/restore.h"
#include "host/save.h"
#include "host/save_queue.h"

#include <list>

namespace kvseq::host {

// What a cache's requests share.
struct Ledger {
    // Seconds per token; 0 until measured, by this process or an earlier one.
    double prefill_cost = 0, restore_cost = 0;
    std::vector<store::Visit> visits; // written with the next save, so that they cost a first token nothing
    std::set<int32_t> message_ends;   // only for a model that needs checkpoints
    SaveQueue queue;
    std::list<std::shared_future<void>> fetches; // kept until done, so that ending a request waits for none

    explicit Ledger(size_t queue_bytes) : queue(queue_bytes) {}
};

// A context, and the shelf that it uses for this request.
struct Track {
    Memory *memory = nullptr;
    std::shared_ptr<const Shelf> shelf;
    bool reads_target = false;
    std::vector<Checkpoint> checkpoints; // they wait for the save, whose chunks they hang from
};

constexpr size_t kLeastTimedTokens = 128; // fewer are mostly overhead

class Request {
  public:
    // `tracks` are the target's and perhaps a draft's. Of the `n_held` tokens, the first `n_exact` are exact.
    Request(Ledger &ledger, std::vector<Track> tracks, int32_t sequence, Tokens prompt, size_t n_held, size_t n_exact,
            bool reuse_edits);

    kvseq_step advance(size_t n_held, double seconds);
    void save(const Tokens &tokens);

    const std::shared_ptr<const Shelf> &shelf() const { return tracks_[0].shelf; }
    // SIZE_MAX unless an edit was reused.
    size_t n_exact() const { return n_exact_; }
    // Where the tokens start that the store did not supply.
    size_t n_old() const { return n_old_; }

    Pace pace;

  private:
    enum class Phase : uint8_t { fetching, waiting, target, draft, catching_up, prefill };

    // Each of these returns false if it must be called again.
    bool fetch(double seconds);
    bool start_target(double seconds);
    bool finish_target(double seconds);
    bool finish_draft(double seconds);
    bool catch_up(double seconds);
    bool is_restored(double seconds);

    bool worth_restoring(size_t n_stored);
    void visit(const Found &found, std::map<std::string, double> add = {});
    void plan_stops();
    void stop_here();
    void save_track(Track &track, const Tokens &tokens);

    Ledger &ledger_;
    std::vector<Track> tracks_;
    const int32_t sequence_;
    const Tokens prompt_;
    const bool reuse_edits_;
    size_t n_ready_, n_exact_, n_first_held_, n_old_ = 0;
    Phase phase_ = Phase::fetching;
    bool needs_room_ = false;
    std::shared_future<void> fetch_;
    Found found_;
    std::optional<Restore> restore_;
    std::set<size_t> stops_;
    std::optional<Edit> edit_;
};

} // namespace kvseq::host
