#include "cache/stored_prefix.h"

#include "cache/decode.h"
#include "cache/record_check.h"
#include "codec/checkpoint.h"
#include "model/ggml_types.h"

namespace kvseq {
namespace {

// Runs on the decoding thread. If a record cannot be read, it sends what of use comes before that record, and ends.
struct PrefixDecoder {
    std::shared_ptr<const PrefixCache> cache;
    CacheHit hit;
    Tokens tokens;
    WritePlan plan;
    SeqId sequence;
    size_t n_held;

    void operator()(PartChannel &channel) const {
        Pool pool(cache->resources().n_threads);
        // Attention is of no use without its checkpoint, so that is decoded first, though it is sent last.
        Buffer<uint8_t> checkpoint;
        if (hit.checkpoint) {
            checkpoint = decode_checkpoint(pool, channel.cancelled());
            if (checkpoint.size() == 0) {
                return;
            }
        }
        const bool joins_checkpoint = hit.checkpoint && plan.joins_checkpoint;
        const View trailer = joins_checkpoint ? state::body_of(checkpoint.view()) : View();

        const ChunkDecoder decoder(cache->resources(), tokens, pool, channel.cancelled());
        for (const Range &range : plan.attention) {
            StatePart part;
            part.attention = decoder.read(hit.match, range, *cache->format().attention, sequence, trailer);
            const size_t end = part.attention.kv.end();
            const bool adds_tokens = end > std::max(range.first, n_held);
            const bool is_cut_short = end < range.last;
            if (!adds_tokens || (is_cut_short && hit.checkpoint)) {
                return;
            }
            part.has_checkpoint = joins_checkpoint;
            channel.send(std::move(part));
            if (is_cut_short) {
                return;
            }
        }

        if (hit.checkpoint && !joins_checkpoint) {
            StatePart part;
            part.checkpoint = std::move(checkpoint);
            part.has_checkpoint = true;
            channel.send(std::move(part));
        }
    }

    // Returns no bytes if the record cannot be read.
    Buffer<uint8_t> decode_checkpoint(Pool &pool, const std::atomic<bool> &stop) const {
        Profiles &profiles = cache->resources().profiles;
        const Digest &id = hit.checkpoint->id;
        const std::optional<store::Record> record = cache->read_checkpoint(id);
        if (!record) {
            return {};
        }
        try {
            Buffer<uint8_t> checkpoint =
                codec::decode_checkpoint(record->payload, tokens, profiles.source(), &converter(), pool, &stop);
            if (const std::optional<state::Layout> &window = cache->format().window) {
                return lay_out_window(checkpoint.view(), *window, sequence, tokens);
            }
            return checkpoint;
        } catch (const Error &error) {
            // The check removes a damaged record. One that passes it and still fails here must not be found again.
            if (error.status() == KVSEQ_ERR_FORMAT && cache->store().read(id, record_check(profiles))) {
                cache->store().exclude_record(id);
            }
            throw;
        }
    }
};

} // namespace

Buffer<uint8_t> lay_out_window(View checkpoint, const state::Layout &window, SeqId sequence, const Tokens &tokens) {
    const state::Parsed stored = state::parse(checkpoint, window.shape.has_values());
    if (!stored.kv || stored.kv->shape != window.shape || stored.kv->end() != tokens.size()) {
        fail(KVSEQ_ERR_FORMAT, "a checkpoint's window is not where it should be");
    }
    state::Layout layout = window.for_range(sequence, tokens, stored.kv->begin, stored.kv->end());
    layout.trailer = stored.layout.trailer;
    state::Built built = state::build(layout);
    built.kv.copy_from(*stored.kv, layout.begin, tokens.size());
    return std::move(built.bytes);
}

RestoreSource stored_prefix(std::shared_ptr<const PrefixCache> cache, const CacheHit &hit, const Prompt &prompt,
                            const Engine &engine, SeqId sequence, size_t n_held) {
    RestoreSource source;
    source.tokens = prompt.prefix(hit.length());
    source.n_held = n_held;
    source.has_checkpoint = hit.checkpoint.has_value();
    const WritePlan plan = engine.plan_writes({n_held, hit.length()});
    source.decode = PrefixDecoder{std::move(cache), hit, source.tokens, plan, sequence, n_held};
    return source;
}

DecodingWork decoding_work(const Engine &engine, const store::Match &path, Range missing) {
    // The tokens before the first, back to the start of its segment, are decoded too, but with no matrix products.
    constexpr double kHistoryTokenCost = 0.4;
    const size_t first = engine.plan_writes(missing).first_position();
    DecodingWork work;
    for (const store::Link &link : path.path) {
        const auto count_within = [&](size_t begin, size_t end) {
            return static_cast<double>(std::clamp<size_t>(link.end, begin, end) -
                                       std::clamp<size_t>(link.begin, begin, end));
        };
        if (link.is_raw) {
            work.raw += count_within(first, missing.last);
        } else {
            work.compressed +=
                count_within(first, missing.last) + kHistoryTokenCost * count_within(codec::segment_of(first), first);
        }
    }
    return work;
}

} // namespace kvseq
