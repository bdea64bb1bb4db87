#include "cache/stored_draft.h"

namespace kvseq {

state::Shape draft_shape(const codec::Profile &profile) {
    state::Shape shape;
    for (const auto head : {&codec::Heads::head_k, &codec::Heads::head_v}) {
        for (const codec::Heads &layer : profile.draft.layers) {
            shape.tensors.push_back({state::kTypeF16, 2 * layer.n_heads * layer.*head});
        }
    }
    return shape;
}

state::Built reconstruct_draft(const PrefixCache &cache, const codec::Profile &profile,
                               const std::vector<store::Link> &chunks, const Tokens &tokens, Pool &pool,
                               const std::atomic<bool> &stop) {
    state::Layout layout;
    layout.shape = draft_shape(profile);
    state::Built all = state::build(layout.for_range(0, {}, chunks.front().begin, chunks.back().end));
    // The last chunk's path nearly always serves all the others, unless the draft's prefix has several variants.
    for (auto chunk = chunks.rbegin(); chunk != chunks.rend();) {
        const store::Match path = cache.resources.store.path_through(chunk->base);
        const auto is_served = [&](const store::Link &target) {
            return std::any_of(path.path.begin(), path.path.end(),
                               [&](const store::Link &own) { return own.id == target.base && own.end >= target.end; });
        };
        const uint32_t last = chunk->end;
        require_sound(is_served(*chunk), "a chunk lacks its draft");
        chunk = std::find_if_not(chunk, chunks.rend(), is_served);
        const uint32_t first = chunk[-1].begin;

        const LoadedChunks loaded = cache.read(path, first, last);
        require_sound(loaded.end() == last, "a chunk lacks its draft");
        const state::Built part = state::build(layout.for_range(0, {}, loaded.start_of(first), last));
        cache.decode_into(part.kv, loaded, tokens, pool, stop);
        all.kv.copy_from(part.kv, first, last);
    }
    return all;
}

} // namespace kvseq
