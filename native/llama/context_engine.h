// The engines for a llama_context that a host owns. One is for llama.cpp as it comes, which can only copy and replace
// whole sequences. The other is for llama.cpp with patches/0001, which can copy and append ranges of positions.
#pragma once

#include "engine/engine.h"
#include "model/facts.h"

struct llama_context;

namespace kvseq {

// What the two have in common.
class ContextEngine : public Engine, public Evaluator {
  public:
    // Probes the context, which empties its first sequence, and returns the engine that suits it.
    static std::shared_ptr<ContextEngine> open(llama_context *context, const ModelFacts &facts, bool reads_target);

    ContextEngine(llama_context *context, ModelFacts facts, StateFormat format);

    const StateFormat &format() const override { return format_; }
    const ContextSizes &sizes() const override { return sizes_; }
    StateFormat probe(SeqId sequence) override;

    size_t length(SeqId sequence) const override;
    bool starts_at_zero(SeqId sequence) const override;
    size_t truncate(SeqId sequence, size_t n_tokens) override;
    Buffer<uint8_t> read_checkpoint(SeqId sequence) const override;
    std::string take_error() override;

    void evaluate(SeqId sequence, const Tokens &tokens, Range range) override;

  protected:
    llama_context *context() const { return context_; }
    // One past the highest position that the sequence holds.
    size_t end_position(SeqId sequence) const;
    // Keeps truncate() from going back before the sequence's present end, until the sequence is emptied.
    void forbid_rewind(SeqId sequence) { min_lengths_[sequence] = length(sequence); }

  private:
    bool can_rewind_to(SeqId sequence, size_t n_tokens) const;

    llama_context *const context_;
    const ModelFacts facts_;
    const StateFormat format_;
    ContextSizes sizes_;
    std::map<SeqId, size_t> min_lengths_;
};

} // namespace kvseq
