// The cache on one context: which shelves a request uses, and what outlives a request.
#pragma once

#include "session/request.h"

#include <list>

namespace kvseq {

class Session {
  public:
    Session(const Settings &settings, llama_context *context, const llama_context_params &params);
    ~Session();
    Session(const Session &) = delete;
    Session &operator=(const Session &) = delete;

    // kvseq.h describes these.
    void attach_draft(const Settings &settings, llama_context *context, const llama_context_params &params,
                      bool reads_target);
    bool can_rewind() const { return target_.memory.probe.rest == CheckpointKind::none; }
    void begin(int32_t sequence, const Settings *request, Tokens prompt, size_t n_held);
    kvseq_step advance(int32_t sequence, size_t n_held, double seconds);
    void save(int32_t sequence, const Tokens &tokens);
    Tokens draft(int32_t sequence, const Tokens &tokens, size_t most);
    uint64_t store_size() const;
    void note_prefill(size_t n_tokens, double seconds);
    void flush(double seconds);
    void confirm(const Tokens &tokens, bool pin);

  private:
    // A context, and all that its KV depends on but the request.
    struct Host {
        Settings settings;
        llama_context_params params; // with the `n_ctx` of one sequence
        ModelFacts facts;
        bool reads_target;
        Memory memory;

        Host(const Settings &given, llama_context *context, const llama_context_params &made_with, bool is_follower);
    };
    // The shelves of one namespace and one set of LoRAs.
    struct Scope {
        Digest adapters; // the identity, less the namespace
        std::shared_ptr<const PrefixCache> target, draft;
        Drafter drafter;
    };
    struct Slot {
        std::shared_ptr<Scope> scope;
        std::optional<Request> request;
    };

    std::shared_ptr<Scope> scope_for(const Settings &request, int32_t sequence);
    Slot &slot_of(int32_t sequence);
    Slot &begun(int32_t sequence);
    void open_store();
    void queue_visits();
    void queue_deferred_checkpoints(uint32_t least_gap);

    const std::shared_ptr<CacheResources> resources_;
    Host target_;
    std::optional<Host> draft_;
    Ledger ledger_;
    FileDigests files_;
    const Identity identity_;
    std::list<std::shared_ptr<Scope>> scopes_; // the last used first
    std::map<int32_t, Slot> slots_;

    bool has_saved_since_flush_ = false;
    mutable std::mutex size_mutex_;
    mutable std::future<uint64_t> size_read_;
    mutable uint64_t last_size_ = 0;
};

} // namespace kvseq
