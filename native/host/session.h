// The cache on one context: the policy behind kvseq_restore() and kvseq_save().
#pragma once

#include "host/profiles.h"
#include "host/root.h"
#include "host/save_queue.h"

namespace kvseq::host {

class Session {
  public:
    Session(const Settings &settings, llama_context *context, const llama_context_params &params);
    ~Session();
    Session(const Session &) = delete;
    Session &operator=(const Session &) = delete;

    bool can_rewind() const { return root_.probe().layout.has_value(); }
    size_t restore(int32_t sequence, const Tokens &prompt, size_t n_held);
    void save(int32_t sequence, Tokens tokens);
    void note_prefill(size_t n_tokens, double seconds);
    void flush();
    void confirm(const Tokens &tokens, bool pin);

  private:
    // The stored path that this session may use. It ends at a snapshot, for a model that cannot rewind.
    store::Match lookup(const Digest &root, const Tokens &tokens);
    store::Match lookup(const Tokens &tokens);
    bool worth_restoring(size_t n_stored, size_t n_held);
    // Cuts `match` short of the first record that cannot be read.
    std::vector<store::Record> read_path(store::Match &match, size_t from) const;
    Buffer<uint8_t> rebuild(int32_t sequence, const Tokens &tokens, store::Match &match);
    void check_sequence(int32_t sequence) const;
    void queue_visits();

    // These run on the queue's thread.
    void store_state(const Tokens &tokens, View state, const std::atomic<bool> &stop);
    std::vector<store::Record> next_chunks(const Digest &root, const Tokens &tokens, const state::Kv &kv, Pool &pool,
                                           const std::atomic<bool> &stop);
    std::vector<store::Record> snapshot_records(const Digest &root, const Tokens &tokens, View state, Pool &pool);

    const Settings settings_;
    llama_context *const context_;
    const store::Store store_;
    const ModelFacts facts_;
    const Identity identity_;
    const Root root_;
    Profiles profiles_;

    // Seconds per token; 0 until measured, by this process or an earlier one.
    double prefill_cost_ = 0, restore_cost_ = 0;
    std::vector<store::Visit> visits_; // written with the next save, so that they cost a first token nothing
    bool said_full_ = false;

    SaveQueue queue_; // last, so that it stops first
};

} // namespace kvseq::host
