#include "engine/callback_engine.h"

#include "base/clock.h"
#include "engine/hadamard.h"
#include "engine/probe.h"

namespace kvseq {
namespace {

// The second probe is one token, repeated this many times.
constexpr size_t kRepeatedTokens = 32;

// The callbacks name no sequence, so the host may have as many as it can tell apart.
constexpr size_t kMaxSequences = 1024;

// llama-server's defaults. They only steer where checkpoints are taken.
constexpr size_t kDefaultBatch = 2048;
constexpr size_t kDefaultUbatch = 512;

// A state, taken apart. It points into the state's bytes.
struct StateParts {
    state::Parsed attention;
    state::Parsed window; // has no `kv` if the model has no sliding window

    StateParts(View bytes, const ModelFacts &facts) : attention(state::parse(bytes, facts.has_values)) {
        if (facts.has_window) {
            window = state::parse_window(bytes, attention);
        }
    }

    bool holds(size_t n_tokens) const {
        return attention.kv && attention.kv->begin == 0 && attention.kv->n_tokens == n_tokens;
    }
    const Bytes &opaque() const { return window.kv ? window.layout.trailer : attention.layout.trailer; }
};

// Nothing in a state says what its layout is. So one counts as known only if all that grows with the tokens is in
// caches that kvseq can read.
bool is_known_layout(const StateParts &probed, const StateParts &repeated) {
    return probed.holds(kProbeTokens) && repeated.holds(kRepeatedTokens) &&
           probed.attention.layout.shape == repeated.attention.layout.shape &&
           probed.opaque().size() == repeated.opaque().size();
}

StateFormat format_of_probes(StateParts probed, const StateParts &repeated, const ModelFacts &facts) {
    if (state::has_hadamard_sizes(probed.attention.layout.dialect)) {
        return format_of_known_layout(probed.attention, probed.window);
    }
    const std::optional<bool> rotation = is_rotated(repeated.attention, facts);
    if (rotation.value_or(false)) {
        mark_as_rotated(probed.attention, facts.head_k);
        if (probed.window.kv) {
            mark_as_rotated(probed.window, facts.window_head_k);
        }
    }
    StateFormat format = format_of_known_layout(probed.attention, probed.window);
    format.is_basis_known = rotation.has_value();
    return format;
}

Buffer<uint8_t> sequence_buffer_of(View body) {
    const Bytes head = state::Head::sequence_buffer(0).after_tokens;
    Buffer<uint8_t> buffer(head.size() + body.size);
    std::copy_n(body.data, body.size, std::copy(head.begin(), head.end(), buffer.data()));
    return buffer;
}

// The store keeps every window in the newest dialect, which is the only one that the first release can read.
Buffer<uint8_t> window_for_store(const state::Parsed &window) {
    state::Layout layout;
    layout.shape = window.layout.shape;
    layout.v_element_bytes = window.layout.v_element_bytes;
    layout = layout.for_range(/*id=*/0, /*tokens=*/{}, window.kv->begin, window.kv->end());
    layout.trailer = window.layout.trailer;
    state::Built built = state::build(layout);
    built.kv.copy_from(*window.kv, window.kv->begin, window.kv->end());
    return std::move(built.bytes);
}

} // namespace

CallbackEngine::CallbackEngine(const kvseq_engine &host, void *user, ModelFacts facts, size_t vocabulary_size,
                               size_t n_ctx)
    : host_(host), user_(user), facts_(std::move(facts)), probe_tokens_(probe_tokens(vocabulary_size)),
      sizes_{kMaxSequences, n_ctx, kDefaultBatch, kDefaultUbatch}, format_(CallbackEngine::probe(0)) {}

Buffer<uint8_t> CallbackEngine::read_state() const {
    Buffer<uint8_t> state(host_.read(nullptr, 0, user_));
    if (state.size() <= state::kBufferHeadBytes || host_.read(state.data(), state.size(), user_) != state.size()) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp did not give the sequence's state");
    }
    return state;
}

Buffer<uint8_t> CallbackEngine::state_of(const Tokens &tokens) const {
    if (host_.evaluate(tokens.data(), tokens.size(), user_) != tokens.size()) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp did not evaluate the probe");
    }
    return read_state();
}

StateFormat CallbackEngine::probe(SeqId /*sequence*/) {
    const Buffer<uint8_t> probed_state = state_of(probe_tokens_);
    const Stopwatch evaluating;
    const Buffer<uint8_t> repeated_state = state_of(Tokens(kRepeatedTokens, probe_tokens_.front()));
    const double seconds = evaluating.seconds();
    host_.truncate(0, user_);

    const StateParts probed(probed_state.view(), facts_);
    const StateParts repeated(repeated_state.view(), facts_);
    StateFormat format;
    if (is_known_layout(probed, repeated)) {
        format = format_of_probes(probed, repeated, facts_);
    } else if (probed_state.size() == repeated_state.size()) { // as for a recurrent model
        format = format_of_opaque_state(probed_state.view(), probed.attention);
    } else {
        fail(KVSEQ_ERR_LLAMA, "this llama.cpp saves this model's state in a layout that kvseq does not know");
    }
    format.seconds_per_token = seconds / kRepeatedTokens;
    return format;
}

size_t CallbackEngine::truncate(SeqId sequence, size_t n_tokens) {
    const Positions &numbers = positions(sequence);
    const size_t n_kept = numbers.has_media() ? std::min(n_tokens, length(sequence)) : n_tokens;
    return numbers.count_before(host_.truncate(numbers.next_position(n_kept), user_));
}

Buffer<uint8_t> CallbackEngine::read(SeqId sequence, Range /*range*/) const {
    return numbered_as_text(sequence, read_state());
}

Buffer<uint8_t> CallbackEngine::read_checkpoint(SeqId sequence) const {
    Buffer<uint8_t> whole = read(sequence, {});
    if (format_.checkpoint_kind == CheckpointKind::whole) {
        return whole;
    }
    StateParts parts(whole.view(), facts_);
    if (!parts.holds(length(sequence)) || parts.window.kv.has_value() != format_.window.has_value()) {
        fail(KVSEQ_ERR_LLAMA, "the sequence's state does not end where its tokens do");
    }
    if (!format_.window) {
        return sequence_buffer_of(parts.opaque());
    }
    state::set_hadamard(parts.window, format_.window->shape.hadamard_k, format_.window->shape.hadamard_v);
    return window_for_store(parts.window);
}

WriteResult CallbackEngine::write(SeqId sequence, const StatePart &part, const Tokens &tokens, size_t /*n_held*/) {
    const View state = whole_state_for_host(sequence, part);
    const size_t n_tokens = part.has_attention() ? part.attention.kv.n_tokens : tokens.size();
    const size_t n_positions = positions(sequence).end_position(n_tokens);
    if (host_.write(state.data, state.size, n_positions, user_) != n_positions) {
        return {WriteResult::Status::refused, 0};
    }
    return {WriteResult::Status::done, n_tokens};
}

} // namespace kvseq
