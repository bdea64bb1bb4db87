#include "session/queue_save.h"

#include "base/clock.h"
#include "cache/save_pieces.h"

namespace kvseq {
namespace {

// This only spares copying what is stored. So if the store does not tell in time, nothing counts as stored.
CacheHit find_stored(const CachedSequence &sequence, const Tokens &tokens, StoreReads &reads,
                     const Deadline &deadline) {
    TimedRead<CacheHit> read(reads, kMinReadTimeout,
                             [cache = sequence.cache, tokens] { return cache->lookup(tokens); });
    try {
        return read.wait(deadline) ? read.get() : CacheHit();
    } catch (const std::exception &) {
        return {};
    }
}

} // namespace

void queue_save(Save save, const CachedSequence &sequence, SessionServices &services,
                const std::function<double(size_t)> &save_wait_seconds, const Deadline &deadline) {
    const Engine &engine = sequence.engine;
    const PrefixCache *cache = sequence.cache.get();
    const StateFormat &format = engine.format();
    const size_t n_tokens = save.tokens.size();
    const bool stores_state = cache->resources().options.level != Level::replay;

    // The queue comes first: a save that ends in between is then seen twice, and not missed.
    const size_t n_pending = outside_media(save.tokens, services.saves.pending_prefix(cache, save.tokens));
    const CacheHit stored = find_stored(sequence, save.tokens, services.reads, deadline);
    const bool needs_last_checkpoint =
        stores_state && format.needs_checkpoints() && stored.length() < n_tokens && sequence.length() == n_tokens;
    if (stored.n_in_trie == n_tokens && !needs_last_checkpoint && save.checkpoints.empty()) {
        return;
    }

    // A range goes on from the pending saves. A copy of a whole sequence has all that they have, and can replace them.
    const bool copies_range = engine.has_ranged_access();
    const Range missing{copies_range ? std::max(stored.n_in_trie, n_pending) : stored.n_in_trie, n_tokens};
    const bool needs_attention = stores_state && format.attention && missing.size() > 0;
    const bool is_replaceable = needs_attention && !copies_range && !format.needs_checkpoints();

    const size_t bytes = stores_state ? engine.read_size(sequence.id, missing) : 0;
    if (is_replaceable) {
        services.saves.drop_replaced(bytes, cache, save.tokens);
    }
    const size_t n_new = n_tokens - std::max(stored.length(), n_pending);
    if (!services.saves.wait_for_memory(bytes, std::min(save_wait_seconds(n_new), deadline.left()))) {
        cache->store().warn_once("not stored: earlier saves are still being written");
        return;
    }

    // The checkpoint comes first, since an engine may have to copy the whole state for a moment to get it.
    if (needs_last_checkpoint) {
        save.checkpoints.push_back({static_cast<uint32_t>(n_tokens), engine.read_checkpoint(sequence.id)});
    }
    if (needs_attention) {
        save.attention = engine.read(sequence.id, missing);
    }
    SaveQueue::Job job;
    job.cache = cache;
    job.tokens = save.tokens;
    job.bytes = save.bytes();
    job.is_replaceable = is_replaceable;
    job.work = [owner = sequence.cache, copied = std::make_shared<const Save>(std::move(save))](
                   const std::atomic<bool> &stop) { write_save(*owner, *copied, stop); };
    services.saves.push(std::move(job));
}

void queue_pieces(const Tokens &tokens, size_t first_new, const CachedSequence &sequence,
                  const std::shared_ptr<const PrefixCache> &approximate_cache, SessionServices &services) {
    if (tokens.size() <= first_new) {
        return;
    }
    const Range range{first_new - std::min(first_new, kMarginTokens), tokens.size()};
    if (!services.saves.wait_for_memory(sequence.engine.read_size(sequence.id, range), /*seconds=*/0)) {
        sequence.cache->store().warn_once("not stored: earlier saves are still being written");
        return;
    }
    auto save = std::make_shared<Save>();
    save->tokens = tokens;
    save->attention = sequence.engine.read(sequence.id, range);

    SaveQueue::Job job;
    job.cache = approximate_cache.get();
    job.bytes = save->bytes();
    job.work = [sources = SpanSources{sequence.cache, approximate_cache}, save,
                first_new](const std::atomic<bool> &stop) { write_pieces(sources, *save, first_new, stop); };
    services.saves.push(std::move(job));
}

} // namespace kvseq
