#include "codec/lossy/reference_rows.h"

#include <algorithm>

namespace kvseq::codec::lossy {

void ReferenceDecoder::add_chunk(const ChunkRange &chunk, const DeltaReference *base, int32_t shift) {
    if (base) {
        add_sources(*base);
    }
    for (size_t position = chunk.begin; position < chunk.used_end(); ++position) {
        if (base && has_reference_row(tokens_, position, base->tokens, shift)) {
            locations_.push_back(locate(*base, position + shift));
        } else {
            locations_.emplace_back();
        }
    }
}

void ReferenceDecoder::add_chunks(const Chain &chain) {
    const std::vector<ChunkRange> ranges = chain.ranges();
    for (size_t i = 0; i < ranges.size(); ++i) {
        const DeltaReference *base = chain.chunks[i].base.get();
        const size_t base_end = base ? base->tokens.size() : 0;
        require_valid(base_end == chain.payloads[i].base_end, "a delta lacks its base");
        add_chunk(ranges[i], base, chain.payloads[i].shift);
    }
}

void ReferenceDecoder::add_sources(const DeltaReference &base) {
    const bool is_known =
        std::any_of(sources_.begin(), sources_.end(), [&](const Source &source) { return source.base == &base; });
    if (is_known) {
        return;
    }
    for (Chain &chain : Chain(base.chunks).independent_chains()) {
        for (const Payload &payload : chain.payloads) {
            require_valid(!payload.is_delta(), "a delta's base is itself a delta");
        }
        if (chain.payloads[0].is_coded_like(header_)) {
            Source &source = sources_.emplace_back();
            source.base = &base;
            source.chain = std::move(chain);
        }
    }
}

ReferenceDecoder::Location ReferenceDecoder::locate(const DeltaReference &base, size_t base_position) {
    for (Source &source : sources_) {
        const size_t begin = source.chain.chunks.front().begin;
        const size_t end = source.chain.chunks.back().used_end();
        if (source.base != &base || base_position < begin || base_position >= end) {
            continue;
        }
        if (!source.decoder) {
            // All of the chain is context, so this decoder needs no summary, and writes nothing to `kv_`.
            constexpr size_t kSummaryWidth = 0;
            RowLayout layout(source.chain.ranges(), source.chain.chunks.size());
            source.decoder = std::make_unique<LossyDecoder>(Reconstructor(
                model_.method(), model_.geometry, kSummaryWidth, kv_, base.tokens, std::move(layout), pool_));
        }
        return {source.decoder.get(), base_position - begin};
    }
    return {};
}

ReferenceRows ReferenceDecoder::decode_stage(size_t stage) {
    if (sources_.empty()) {
        return {};
    }
    for (const Source &source : sources_) {
        if (source.decoder) {
            const std::vector<View> sections = source.chain.sections_at(stage, model_.geometry.n_stages());
            source.decoder->decode_stage(stage, model_.maps(stage), sections, ReferenceRows());
        }
    }
    ReferenceRows rows;
    rows.reserve(locations_.size());
    for (const Location &location : locations_) {
        rows.push_back(location.decoder ? location.decoder->reconstructor().history()[location.row] : nullptr);
    }
    return rows;
}

} // namespace kvseq::codec::lossy
