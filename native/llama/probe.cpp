// Fingerprints are stored, so the probe's tokens and the places that it samples cannot change.
#include "llama/probe.h"

#include "base/clock.h"
#include "base/digest.h"
#include "base/threads.h"
#include "kernels/gemm.h"

#include <cmath>

namespace kvseq {
namespace {

constexpr int32_t kProbeTokens = 6;
constexpr int32_t kMaxProbeToken = 2000; // low ids are ordinary text in most vocabularies
constexpr size_t kFingerprintSamples = 256;
constexpr size_t kSampledPositions = 3; // the last ones

// Spreads 0, 1, 2... over [0, range), by Knuth's multiplicative hash.
size_t scatter(size_t i, size_t range) { return (i * 2654435761U + 977) % range; }

// Three decimals or so are enough, and keep the JSON short. It has no infinity or NaN.
float round_sample(float value) { return std::isfinite(value) ? std::round(value * 1024) / 1024 : 0; }

void evaluate_probe_tokens(llama_context *context, SeqId sequence, bool reads_target) {
    const int32_t n_candidates = std::min(vocabulary_size(context), kMaxProbeToken);
    const auto n_batch = static_cast<int32_t>(libllama().llama_n_batch(context));
    for (int32_t first = 0; first < kProbeTokens; first += n_batch) {
        Batch batch(context);
        for (int32_t position = first; position < std::min(kProbeTokens, first + n_batch); ++position) {
            const auto token = static_cast<int32_t>(scatter(position, n_candidates));
            batch.add(sequence, token, position, /*wants_logits=*/position == kProbeTokens - 1);
            if (reads_target) {
                batch.add_zero_hidden_state();
            }
        }
        batch.evaluate();
    }
}

std::vector<float> sample_logits(llama_context *context) {
    const float *logits = libllama().llama_get_logits_ith(context, -1);
    if (!logits) {
        return {};
    }
    const size_t n_logits = vocabulary_size(context);
    std::vector<float> samples;
    for (size_t i = 0; i < kFingerprintSamples; ++i) {
        samples.push_back(round_sample(logits[scatter(i, n_logits)]));
    }
    return samples;
}

// Samples the tensors that are f16.
std::vector<float> sample_kv(const state::Kv &kv) {
    std::vector<float> samples;
    for (size_t i = 0; i < kFingerprintSamples; ++i) {
        const size_t tensor = i % kv.shape.tensors.size();
        const state::TensorShape &shape = kv.shape.tensors[tensor];
        if (shape.type != state::kTypeF16 || shape.width() == 0) {
            continue;
        }
        uint16_t half = 0;
        const state::Columns channel{tensor, scatter(i, shape.width()) * sizeof half, sizeof half};
        const size_t position = kv.n_tokens - 1 - i % kSampledPositions;
        kv.read(channel, position, /*count=*/1, &half, /*stride=*/sizeof half);
        float value = 0;
        kernels::f16_to_f32(&half, &value, 1);
        samples.push_back(round_sample(value));
    }
    return samples;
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

state::Layout without_tokens(const state::Layout &layout) { return layout.for_range(0, {}, 0, 0); }

// Sets the format's layouts and kind of checkpoint, and returns a digest of all their shapes.
Digest describe_known_layout(StateFormat &format, const state::Parsed &whole, const ProbeStates &states,
                             bool has_window, bool has_values) {
    const Bytes &trailer = whole.layout.trailer;
    format.attention = without_tokens(whole.layout);
    format.checkpoint_kind = trailer.empty() ? CheckpointKind::none : CheckpointKind::partial;
    Writer shapes;
    format.attention->shape.write(shapes);

    size_t n_opaque_bytes = trailer.size();
    if (has_window && !trailer.empty()) {
        const state::Parsed window = state::parse(states.partial.view(), has_values);
        if (window.kv) {
            format.window = without_tokens(window.layout);
            format.window->shape.write(shapes);
            n_opaque_bytes = window.layout.trailer.size();
        }
    }
    shapes.varint(n_opaque_bytes);
    return digest(shapes.bytes);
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
    format.has_own_state = copy_state(context, sequence).size() != state::kBufferHeadBytes;
    if (!format.has_own_state) {
        return result;
    }

    const Stopwatch evaluating;
    evaluate_probe_tokens(context, sequence, reads_target);
    format.seconds_per_token = evaluating.seconds() / kProbeTokens;
    // A drafter that reads the target was given zeros in its place, so its values say nothing.
    format.fingerprint["logits"] = reads_target ? std::vector<float>() : sample_logits(context);
    format.fingerprint["cache"] = Json::array();
    const ProbeStates states = copy_probe_states(context, sequence);
    clear_sequence(context, sequence);
    llama.llama_perf_context_reset(context);

    require_known_head(states.whole, sequence);
    const state::Parsed whole = state::parse(states.whole.view(), facts.has_values);
    const bool has_window = llama.llama_model_n_swa(model) != 0;
    const bool expects_checkpoint = (has_window || has_recurrent_state(model)) && !reads_target;
    if (!is_known_layout(whole, states, expects_checkpoint)) {
        // The whole state is then the checkpoint, and fits only a context that lays it out in the same way.
        format.fingerprint["shape"] = join(states.whole.size(), " bytes, ", whole.layout.v_element_bytes);
        return result;
    }

    format.fingerprint["shape"] = describe_known_layout(format, whole, states, has_window, facts.has_values).hex();
    if (!reads_target) {
        format.fingerprint["cache"] = sample_kv(*whole.kv);
    }
    const View attention_bytes(states.whole.data(), states.whole.size() - whole.layout.trailer.size());
    result.has_ranged_access = states.ranged.view().copy() == attention_bytes.copy();
    return result;
}

} // namespace kvseq
