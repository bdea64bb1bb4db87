#include "cache/copied_prefix.h"

#include "cache/stored_prefix.h"

namespace kvseq {
namespace {

// Runs on the decoding thread. A state names its sequence and its stream, so each part is built anew.
struct CopyDecoder {
    std::shared_ptr<const PrefixCopy> copy;
    StateFormat format;
    Tokens tokens;
    WritePlan plan;
    SeqId sequence;

    void operator()(PartChannel &channel) const {
        Buffer<uint8_t> checkpoint;
        if (format.window) {
            checkpoint = lay_out_window(copy->checkpoint.view(), *format.window, sequence, tokens);
        } else if (format.needs_checkpoints()) {
            checkpoint = Buffer<uint8_t>(copy->checkpoint.size());
            std::copy_n(copy->checkpoint.view().data, checkpoint.size(), checkpoint.data());
        }
        const bool joins_checkpoint = format.needs_checkpoints() && plan.joins_checkpoint;

        std::optional<state::Kv> kv;
        if (format.attention) {
            kv = state::parse_as(copy->attention.view(), *format.attention).kv;
        }
        for (const Range &range : plan.attention) {
            if (!kv || kv->begin > range.first || kv->end() < range.last) {
                fail(KVSEQ_ERR_LLAMA, "the sequence has gaps or repeated positions");
            }
            state::Layout layout = format.attention->for_range(sequence, tokens, range.first, range.last);
            if (joins_checkpoint) {
                layout.trailer = state::body_of(checkpoint.view()).copy();
            }
            StatePart part;
            part.attention = state::build(layout);
            part.attention.kv.copy_from(*kv, range.first, range.last);
            part.has_checkpoint = joins_checkpoint;
            channel.send(std::move(part));
        }

        if (format.needs_checkpoints() && !joins_checkpoint) {
            StatePart part;
            part.checkpoint = std::move(checkpoint);
            part.has_checkpoint = true;
            channel.send(std::move(part));
        }
    }
};

} // namespace

RestoreSource copied_prefix(std::shared_ptr<const PrefixCopy> copy, const Tokens &prompt, const Engine &engine,
                            SeqId sequence, size_t n_held) {
    RestoreSource source;
    source.tokens = prefix_of(prompt, copy->n_tokens);
    source.n_held = n_held;
    source.has_checkpoint = engine.format().needs_checkpoints();
    const WritePlan plan = engine.plan_writes({n_held, copy->n_tokens});
    source.decode = CopyDecoder{std::move(copy), engine.format(), source.tokens, plan, sequence};
    return source;
}

} // namespace kvseq
