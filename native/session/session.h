// The cache on one host context: a kvseq_cache. It keeps a Request for each sequence, and all that outlives them.
#pragma once

#include "session/idle_work.h"
#include "session/request.h"
#include "session/retokenizer.h"
#include "session/scopes.h"
#include "session/store_size.h"

namespace kvseq {

// kvseq.h describes the public methods, under the same names with kvseq_ in front.
class Session {
  public:
    // Opening an engine empties its context. So call these two first, which throw what the constructor and
    // attach_draft() cannot work with.
    static void require_usable(const CacheOptions &options);
    void require_draft_allowed(size_t n_draft_sequences) const;

    Session(std::shared_ptr<CacheResources> resources, HostContext target, std::shared_ptr<const Tokenizer> tokenizer,
            Calibrator calibrator = {}, HostActivity::Times idle_times = {});
    ~Session();
    Session(const Session &) = delete;
    Session &operator=(const Session &) = delete;

    void attach_draft(HostContext draft_model);
    bool can_rewind() const { return !target_.engine->format().needs_checkpoints(); }
    bool has_window() const { return target_.engine->format().window.has_value(); }

    void set_projector(const Path &path, const std::string &settings);
    Tokens add_medium(SeqId sequence, const kvseq_medium &description);

    // With no `options`, the request has those that the cache was attached with.
    Tokens retokenize(SeqId sequence, const Tokens &prompt, const std::optional<RequestOptions> &options = {});
    void note_exact(SeqId sequence, size_t n_exact) { slot_of(sequence).n_exact = n_exact; }
    void begin(SeqId sequence, Prompt prompt, size_t n_held, const std::optional<RequestOptions> &options = {});
    kvseq_step advance(SeqId sequence, size_t n_held, double seconds);
    void save_progress(SeqId sequence, size_t n_held);
    Json end(SeqId sequence);
    Json log_request(const Json &record);
    void save(SeqId sequence, const Prompt &evaluated);
    Tokens draft(SeqId sequence, const Tokens &tokens, size_t max_tokens);

    uint64_t store_size() const { return store_size_.read(*resources_); }
    void note_prefill(size_t n_tokens, double seconds) { services_.costs.note_prefill(n_tokens, seconds); }
    void set_idle(bool is_idle);
    bool is_saving() const { return services_.saves.is_busy(); }
    void flush(double seconds);
    void confirm(const Prompt &prompt, bool pin);

  private:
    struct Slot {
        std::shared_ptr<Scope> scope;
        std::optional<Request> request;
        bool has_ended = true;         // whether the request's record has been taken
        std::optional<size_t> n_exact; // as the host has noted it for the next request
        DraftLength draft_length;
        std::vector<Medium> media; // those of the last prompt, and those added since
    };

    RequestOptions attached_options() const { return {target_.model, target_.cache}; }
    std::shared_ptr<const PrefixCache> attached_cache();
    Slot &slot_of(SeqId sequence);
    Slot &slot_with_request(SeqId sequence);
    void place_media(SeqId sequence, const Prompt &prompt);
    void open_store();
    void log_unless_ended(Slot &slot);
    void note_save();
    void queue(SaveQueue::Work work);
    void queue_digest(const store::Record &record);
    void queue_access_log();
    void queue_deferred_checkpoints(uint32_t min_gap);

    const std::shared_ptr<CacheResources> resources_;
    const HostContext target_;
    std::optional<HostContext> draft_model_;
    SessionServices services_;
    FileDigests files_;
    Scopes scopes_;
    Retokenizer retokenizer_;
    Digest projector_;
    std::map<SeqId, Slot> slots_;
    bool has_saved_since_flush_ = false;
    const IdleWork idle_work_;
    std::once_flag starts_idle_work_;
    mutable StoreSize store_size_;
};

} // namespace kvseq
