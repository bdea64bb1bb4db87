// Finds the spans of a prompt whose tokens are stored somewhere else: after other text, or at other positions. Their
// KV never saw what now comes before them, so reusing it is approximate. docs/edits.md describes the method.
//
//     prompt:   | stored prefix | new | margin | span | new | margin | span | new | tail |
//
// The host evaluates all but the prefix and the spans. A margin's tokens are stored with its span, but their KV depends
// most on the text before them.
#pragma once

#include "cache/prefix_cache.h"
#include "engine/engine.h"

namespace kvseq {

constexpr size_t kMarginTokens = 16;
constexpr size_t kMinSpanTokens = 32;

// The two tries of one model and namespace.
struct SpanSources {
    std::shared_ptr<const PrefixCache> exact;
    // It holds KV that was computed on approximate KV, in pieces of prompts: see save_pieces.h.
    std::shared_ptr<const PrefixCache> approximate;
};

struct Span {
    Range range; // positions of the prompt

    // The stored sequence that has these tokens, up to the last of them.
    std::shared_ptr<const PrefixCache> cache;
    store::Match path;
    Tokens tokens;

    // The position that a token of the prompt has in that sequence.
    size_t stored_position(size_t position) const { return position + tokens.size() - range.last; }
};

// The longest spans that lie within `wanted`, in the prompt's order. They do not overlap, and each has at least
// kMinSpanTokens. The `n_margin` tokens before each match too. Only the sequences that were used last are searched.
std::vector<Span> find_spans(const SpanSources &sources, const Tokens &prompt, Range wanted, size_t n_margin);

} // namespace kvseq
