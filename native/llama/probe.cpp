#include "llama/probe.h"

#include "base/clock.h"
#include "engine/probe.h"

namespace kvseq {
namespace {

void evaluate_probe_tokens(llama_context *context, SeqId sequence, bool reads_target) {
    const Tokens tokens = probe_tokens(vocabulary_size(context));
    const auto n_batch = static_cast<int32_t>(libllama().llama_n_batch(context));
    for (int32_t first = 0; first < kProbeTokens; first += n_batch) {
        Batch batch(context);
        for (int32_t position = first; position < std::min(kProbeTokens, first + n_batch); ++position) {
            batch.add(sequence, tokens[position], position, /*wants_logits=*/position == kProbeTokens - 1);
            if (reads_target) {
                batch.add_zero_hidden_state();
            }
        }
        batch.evaluate();
    }
}

std::vector<float> sample_last_logits(llama_context *context) {
    const float *logits = libllama().llama_get_logits_ith(context, -1);
    return logits ? sample_logits(logits, vocabulary_size(context)) : std::vector<float>();
}

// The ways in which llama.cpp can copy the probe's sequence.
struct ProbeStates {
    Buffer<uint8_t> whole;
    Buffer<uint8_t> partial; // with LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
    Buffer<uint8_t> ranged;  // empty without the patches
};

ProbeStates copy_probe_states(llama_context *context, SeqId sequence) {
    ProbeStates states;
    states.whole = copy_state(context, sequence);
    states.partial = copy_state(context, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    if (libllama().llama_state_seq_get_range) {
        states.ranged = copy_range(context, sequence, 0, kProbeTokens);
    }
    return states;
}

void require_known_head(const Buffer<uint8_t> &state, SeqId sequence) {
    const Bytes head = state::Head::sequence_buffer(sequence).after_tokens;
    if (state.size() < head.size() || !std::equal(head.begin(), head.end(), state.data())) {
        fail(KVSEQ_ERR_LLAMA, "this llama.cpp saves its state in a format that kvseq was not built for");
    }
}

// Nothing in a state says what its layout is. So one counts as known only if its parts add up, byte for byte: an
// attention cache with every position, and then exactly the partial state.
bool is_known_layout(const state::Parsed &whole, const ProbeStates &states, bool expects_checkpoint) {
    if (!whole.kv || whole.kv->n_tokens != kProbeTokens) {
        return false;
    }
    const Bytes &trailer = whole.layout.trailer;
    if (expects_checkpoint && trailer.empty()) {
        return false; // what looks like an attention cache is the window itself, which will drop positions
    }
    return trailer == state::body_of(states.partial.view()).copy();
}

} // namespace

ProbeResult probe_context(llama_context *context, const ModelFacts &facts, SeqId sequence, bool reads_target) {
    const LlamaApi &llama = libllama();
    const llama_model *model = llama.llama_get_model(context);
    if (!llama.llama_get_memory(context) || (llama.llama_model_has_encoder(model) && !reads_target)) {
        fail(KVSEQ_ERR_MODEL, "this model keeps no state that is a function of its prompt");
    }
    ProbeResult result;
    StateFormat &format = result.format;
    clear_sequence(context, sequence);
    if (copy_state(context, sequence).size() == state::kBufferHeadBytes) {
        format.has_own_state = false;
        return result;
    }

    const Stopwatch evaluating;
    evaluate_probe_tokens(context, sequence, reads_target);
    const double seconds = evaluating.seconds();
    const std::vector<float> logits = reads_target ? std::vector<float>() : sample_last_logits(context);
    const ProbeStates states = copy_probe_states(context, sequence);
    clear_sequence(context, sequence);
    llama.llama_perf_context_reset(context);

    require_known_head(states.whole, sequence);
    const state::Parsed whole = state::parse(states.whole.view(), facts.has_values);
    const bool has_window = llama.llama_model_n_swa(model) != 0;
    const bool expects_checkpoint = (has_window || has_recurrent_state(model)) && !reads_target;
    if (is_known_layout(whole, states, expects_checkpoint)) {
        const bool saves_window = has_window && !whole.layout.trailer.empty();
        format = format_of_known_layout(whole, saves_window ? state::parse(states.partial.view(), facts.has_values)
                                                            : state::Parsed());
        const View attention_bytes(states.whole.data(), states.whole.size() - whole.layout.trailer.size());
        result.has_ranged_access = states.ranged.view().copy() == attention_bytes.copy();
    } else {
        format = format_of_opaque_state(states.whole.view(), whole);
    }
    format.seconds_per_token = seconds / kProbeTokens;
    format.fingerprint["logits"] = logits;
    if (reads_target) {
        // Such a drafter was given zeros in place of the target's hidden states, so its values say nothing.
        format.fingerprint["cache"] = Json::array();
    }
    return result;
}

} // namespace kvseq
