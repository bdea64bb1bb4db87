#include "cache/moved_span.h"

#include "cache/decode.h"
#include "codec/common/rope.h"
#include "model/ggml_types.h"

namespace kvseq {
namespace {

// Runs on the decoding thread. If a record cannot be read, it ends early.
struct SpanDecoder {
    Span span;
    Tokens prompt;
    WritePlan plan;
    SeqId sequence;
    // The sequence's state before the span, if the plan's first part replaces that too.
    std::shared_ptr<const Buffer<uint8_t>> held_state;

    void operator()(PartChannel &channel) const {
        const PrefixCache &cache = *span.cache;
        const state::Layout &layout = *cache.format().attention;
        Pool pool(cache.resources().n_threads);
        const ChunkDecoder decoder(cache.resources(), span.tokens, pool, channel.cancelled());
        for (const Range &range : plan.attention) {
            const size_t first = std::max(range.first, span.range.first);
            const Range in_store{span.stored_position(first), span.stored_position(range.last)};
            state::Built stored = decoder.read(span.path, in_store, layout, sequence);
            if (stored.kv.end() < in_store.last) {
                return;
            }
            StatePart part;
            part.attention = state::build(layout.for_range(sequence, prompt, range.first, range.last));
            add_converter(stored.kv);
            add_converter(part.attention.kv);
            if (!move_kv(cache, stored.kv, in_store.first, part.attention.kv, first, in_store.size(), pool)) {
                return;
            }
            stored = {};
            if (range.first < first) {
                copy_held_positions(part.attention.kv, layout);
            }
            channel.send(std::move(part));
        }
    }

    void copy_held_positions(const state::Kv &out, const state::Layout &layout) const {
        const std::optional<state::Kv> held = state::parse_as(held_state->view(), layout).kv;
        if (!held || held->shape != out.shape || held->begin > out.begin || held->end() != span.range.first) {
            fail(KVSEQ_ERR_LLAMA, "the sequence has gaps or repeated positions");
        }
        out.copy_from(*held, out.begin, span.range.first);
    }
};

} // namespace

bool move_kv(const PrefixCache &cache, const state::Kv &from, size_t from_first, const state::Kv &to, size_t to_first,
             size_t count, Pool &pool) {
    const codec::EncodeParams params = cache.encode_params();
    if (!params.is_lossy(from)) {
        return false;
    }
    codec::Geometry geometry = params.profile ? params.profile->geometry : params.geometry;
    if (!params.profile) {
        codec::detect_pairing(geometry, from, from.begin, from.end(), pool);
    }
    codec::move_positions(geometry, from, from_first, to, to_first, count, pool);
    return true;
}

RestoreSource moved_span(const Span &span, const Tokens &prompt, const Engine &engine, SeqId sequence) {
    SpanDecoder decoder{span, prompt, engine.plan_writes(span.range), sequence};
    if (const Range held{decoder.plan.first_position(), span.range.first}; held.size() > 0) {
        decoder.held_state = std::make_shared<const Buffer<uint8_t>>(engine.read(sequence, held));
    }
    RestoreSource source;
    source.tokens = prefix_of(prompt, span.range.last);
    source.n_held = span.range.first;
    source.decode = std::move(decoder);
    return source;
}

} // namespace kvseq
