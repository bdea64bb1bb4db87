// The engine behind kvseq_attach_engine(): one sequence of any version of llama.cpp, which a host copies and replaces
// whole. All that kvseq knows of that build, it learns from the states of two probes.
#pragma once

#include "engine/engine.h"
#include "model/facts.h"

namespace kvseq {

class CallbackEngine final : public Engine {
  public:
    // Probes the sequence, which empties it. Throws KVSEQ_ERR_LLAMA if that fails, or the layout is unknown.
    CallbackEngine(const kvseq_engine &host, void *user, ModelFacts facts, size_t vocabulary_size, size_t n_ctx);

    const StateFormat &format() const override { return format_; }
    const ContextSizes &sizes() const override { return sizes_; }
    StateFormat probe(SeqId sequence) override;
    bool has_ranged_access() const override { return false; }

    size_t length(SeqId sequence) const override { return positions(sequence).count_before(host_.length(user_)); }
    bool starts_at_zero(SeqId /*sequence*/) const override { return true; }
    size_t truncate(SeqId sequence, size_t n_tokens) override;

    Buffer<uint8_t> read(SeqId sequence, Range range) const override;
    size_t read_size(SeqId /*sequence*/, Range /*range*/) const override { return host_.read(nullptr, 0, user_); }
    Buffer<uint8_t> read_checkpoint(SeqId sequence) const override;

    WritePlan plan_writes(Range missing) const override { return WritePlan::whole_sequence(format_, missing.last); }
    WriteResult write(SeqId sequence, const StatePart &part, const Tokens &tokens, size_t n_held) override;
    std::string take_error() override { return ""; }

  private:
    Buffer<uint8_t> read_state() const;
    Buffer<uint8_t> state_of(const Tokens &tokens) const;

    const kvseq_engine host_;
    void *const user_;
    const ModelFacts facts_;
    const Tokens probe_tokens_;
    ContextSizes sizes_;
    StateFormat format_;
};

} // namespace kvseq
