#include "llama/context_engine.h"

#include "codec/common/chunk.h"
#include "llama/probe.h"

namespace kvseq {
namespace {

class WholeSequenceEngine final : public ContextEngine {
  public:
    using ContextEngine::ContextEngine;

    bool has_ranged_access() const override { return false; }

    Buffer<uint8_t> read(SeqId sequence, Range /*range*/) const override {
        return numbered_as_text(sequence, copy_state(context(), sequence));
    }

    size_t read_size(SeqId sequence, Range /*range*/) const override {
        return libllama().llama_state_seq_get_size_ext(context(), sequence, 0);
    }

    WritePlan plan_writes(Range missing) const override { return WritePlan::whole_sequence(format(), missing.last); }

    WriteResult write(SeqId sequence, const StatePart &part, const Tokens &tokens, size_t /*n_held*/) override {
        const bool is_taken = set_state(context(), sequence, whole_state_for_host(sequence, part));
        if (format().checkpoint_kind == CheckpointKind::whole) {
            forbid_rewind(sequence); // kvseq cannot tell what a state of unknown layout has kept of earlier positions
        }
        if (!is_taken) {
            return {WriteResult::Status::full, 0};
        }
        return {WriteResult::Status::done, part.has_attention() ? part.attention.kv.n_tokens : tokens.size()};
    }
};

class RangedEngine final : public ContextEngine {
  public:
    using ContextEngine::ContextEngine;

    bool has_ranged_access() const override { return true; }

    Buffer<uint8_t> read(SeqId sequence, Range range) const override {
        const Positions &numbers = positions(sequence);
        return numbered_as_text(sequence, copy_range(context(), sequence, numbers.next_position(range.first),
                                                     numbers.end_position(range.last)));
    }

    size_t read_size(SeqId /*sequence*/, Range range) const override {
        return range.size() * format().attention->shape.token_bytes();
    }

    WritePlan plan_writes(Range missing) const override { return WritePlan::by_segment(missing); }

    WriteResult write(SeqId sequence, const StatePart &part, const Tokens &tokens, size_t n_held) override {
        if (part.has_attention()) {
            return append_one_chunk(sequence, part.attention.kv, tokens, n_held);
        }
        const View state = part.checkpoint.view();
        const size_t n_taken = libllama().llama_state_seq_set_data_ext(context(), state.data, state.size, sequence,
                                                                       LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
        return {n_taken == state.size ? WriteResult::Status::done : WriteResult::Status::refused, n_held};
    }

  private:
    WriteResult append_one_chunk(SeqId sequence, const state::Kv &kv, const Tokens &tokens, size_t n_held) {
        const size_t last = std::min<size_t>(kv.end(), round_up(n_held + 1, codec::kChunkTokens));
        Buffer<uint8_t> spare = std::move(last_chunk_bytes_);
        const auto reuse = [&](size_t size) { return size == spare.size() ? std::move(spare) : Buffer<uint8_t>(size); };
        state::Built chunk = state::build(format().attention->for_range(sequence, tokens, n_held, last), reuse);
        chunk.kv.copy_from(kv, n_held, last);
        positions(sequence).number_for_host(chunk.bytes, *format().attention, n_held);
        const View state = chunk.bytes.view();
        if (libllama().llama_state_seq_append_range(context(), state.data, state.size, sequence) == state.size) {
            if (last == kv.end()) {
                return {WriteResult::Status::done, last};
            }
            last_chunk_bytes_ = std::move(chunk.bytes);
            return {WriteResult::Status::more, last};
        }
        // Only a full context leaves the sequence as it was. With checkpoints, length() cannot show that: it is not the
        // attention's own.
        const bool is_intact =
            !format().needs_checkpoints() && end_position(sequence) == positions(sequence).end_position(n_held);
        return {is_intact ? WriteResult::Status::full : WriteResult::Status::refused, n_held};
    }

    Buffer<uint8_t> last_chunk_bytes_; // kept for the next chunk, since new pages cost more than the copy does
};

} // namespace

std::shared_ptr<ContextEngine> ContextEngine::open(llama_context *context, const ModelFacts &facts, bool reads_target) {
    const ProbeResult probed = probe_context(context, facts, /*sequence=*/0, reads_target);
    if (probed.has_ranged_access) {
        return std::make_shared<RangedEngine>(context, facts, probed.format);
    }
    return std::make_shared<WholeSequenceEngine>(context, facts, probed.format);
}

ContextEngine::ContextEngine(llama_context *context, ModelFacts facts, StateFormat format)
    : context_(context), facts_(std::move(facts)), format_(std::move(format)) {
    sizes_.n_sequences = libllama().llama_n_seq_max(context);
    sizes_.n_ctx = libllama().llama_n_ctx_seq(context);
    sizes_.n_batch = libllama().llama_n_batch(context);
    sizes_.n_ubatch = libllama().llama_n_ubatch(context);
}

StateFormat ContextEngine::probe(SeqId sequence) { return probe_context(context_, facts_, sequence).format; }

size_t ContextEngine::length(SeqId sequence) const { return positions(sequence).count_before(end_position(sequence)); }

size_t ContextEngine::end_position(SeqId sequence) const {
    return libllama().llama_memory_seq_pos_max(libllama().llama_get_memory(context_), sequence) + 1;
}

bool ContextEngine::starts_at_zero(SeqId sequence) const {
    if (format_.needs_checkpoints()) {
        return true; // llama.cpp reports where the window or the recurrent state starts, which says nothing of a shift
    }
    return libllama().llama_memory_seq_pos_min(libllama().llama_get_memory(context_), sequence) == 0;
}

// llama.cpp does not always notice when a model cannot go back that far.
bool ContextEngine::can_rewind_to(SeqId sequence, size_t n_tokens) const {
    if (!format_.needs_checkpoints()) {
        return true;
    }
    const LlamaApi &llama = libllama();
    const llama_model *model = llama.llama_get_model(context_);
    const auto min_length = min_lengths_.find(sequence);
    if (has_recurrent_state(model) || (min_length != min_lengths_.end() && n_tokens < min_length->second)) {
        return false;
    }
    // The sequence must still hold all that the next token's window covers.
    const llama_pos next = positions(sequence).next_position(n_tokens);
    const int32_t window = llama.llama_model_n_swa(model);
    const llama_pos first_needed = window == 0 ? 0 : std::max(next - window + 1, 0);
    return llama.llama_memory_seq_pos_min(llama.llama_get_memory(context_), sequence) <= first_needed;
}

size_t ContextEngine::truncate(SeqId sequence, size_t n_tokens) {
    const size_t n_held = length(sequence);
    const size_t n_kept = positions(sequence).whole(std::min(n_tokens, n_held));
    const bool can_keep = n_kept > 0 && (n_kept == n_held || can_rewind_to(sequence, n_kept));
    llama_memory_t memory = libllama().llama_get_memory(context_);
    if (can_keep && libllama().llama_memory_seq_rm(memory, sequence, positions(sequence).next_position(n_kept), -1)) {
        return n_kept;
    }
    clear_sequence(context_, sequence);
    min_lengths_.erase(sequence);
    return 0;
}

Buffer<uint8_t> ContextEngine::read_checkpoint(SeqId sequence) const {
    const bool is_partial = format_.checkpoint_kind == CheckpointKind::partial;
    return copy_state(context_, sequence, is_partial ? LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY : 0);
}

std::string ContextEngine::take_error() { return take_logged_error(); }

void ContextEngine::evaluate(SeqId sequence, const Tokens &tokens, Range range) {
    Batch batch(context_);
    for (size_t position = range.first; position < range.last; ++position) {
        batch.add(sequence, tokens[position], static_cast<int32_t>(position), /*wants_logits=*/false);
    }
    batch.evaluate();
}

} // namespace kvseq
