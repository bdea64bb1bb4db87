#include "cache/record_writer.h"

#include "store/admission.h"

namespace kvseq {
namespace {

bool any_has_base(const RecordWriter::Records &records) {
    return std::any_of(records.begin(), records.end(),
                       [](const store::Record &record) { return static_cast<bool>(record.header.base); });
}

} // namespace

RecordWriter::RecordWriter(const PrefixCache &cache, const Save &save, Pool &pool, const std::atomic<bool> &stop)
    : cache_(cache), save_(save), stop_(stop), store_(cache.store().until(stop)),
      compactor_(cache.resources(), pool, stop), may_store_raw_(cache.may_store_raw()),
      may_use_bases_(!cache.resources().store_options.is_self_contained) {}

void RecordWriter::append_all(const NextRecords &next) {
    Digest contested_edge; // where the last try found that another writer had got there first
    int n_retries = 0;
    while (n_retries <= kMaxRetries && !stop_) {
        const std::optional<Digest> root = cache_.root().find_or_add(store_);
        if (!root) {
            throw store_.refuse(keys_from(0));
        }
        store::RecordChain offer;
        offer.records = next(*root);
        if (offer.records.empty()) {
            return;
        }
        const store::Header &first = offer.records.front().header;
        const store::Header &last = offer.records.back().header;
        for (const store::Record &record : offer.records) {
            offer.keys.push_back(key_at(record.header.end()));
        }
        offer.earlier_bytes = bytes_written_;
        // If `next` did not go on from the other writer's record, this process cannot use it, and needs its own.
        offer.allows_duplicate = first.edge() == contested_edge;

        switch (make_room_and_append(offer)) {
        case store::Store::Outcome::stored:
            for (const store::Record &record : offer.records) {
                bytes_written_ += record.payload.size();
            }
            if (last.kind == store::Kind::checkpoint || last.end() == save_.tokens.size()) {
                return;
            }
            break;
        case store::Store::Outcome::stale:
            contested_edge = first.edge();
            ++n_retries;
            break;
        case store::Store::Outcome::full:
            if (first.coding == store::Coding::raw) {
                may_store_raw_ = false;
            } else if (any_has_base(offer.records)) {
                may_use_bases_ = false; // so that the base itself can be evicted to make room
            } else {
                throw store_.refuse(keys_from(first.begin));
            }
            break;
        }
    }
}

// The raw tier must never be the reason for an eviction, so raw chunks are compressed first.
store::Store::Outcome RecordWriter::make_room_and_append(const store::RecordChain &offer) const {
    const uint64_t bytes = offer.bytes();
    if (offer.records.front().header.coding != store::Coding::raw) {
        compactor_.make_room_for(bytes);
    } else if (!compactor_.compress_until([&](const store::RawTier &tier) { return tier.has_room_for(bytes); })) {
        return store::Store::Outcome::full;
    }
    return store_.append(offer);
}

store::Match RecordWriter::stored_path(const Digest &root, const Tokens &tokens) const {
    store::Match match = cache_.match(root, tokens, cache_.chunk_level());
    if (match.met_unreadable && match.length() < tokens.size()) {
        fail(KVSEQ_ERR_IO, "the entries that it continues cannot be read");
    }
    return match;
}

void RecordWriter::place(store::Record &record, const Digest &parent, uint32_t begin, uint32_t end) const {
    record.header.parent = parent;
    record.header.begin = begin;
    record.header.tokens.assign(save_.tokens.begin() + begin, save_.tokens.begin() + end);
    record.name();
    record.header.id = store_.unused_id(record.header.id); // a newer kvseq's record may have that name
}

Digest RecordWriter::key_at(size_t n_tokens) const {
    return store::prefix_key(cache_.root().name(), save_.tokens, n_tokens);
}

// The keys of all the records that the save would have stored from that position on. From 0, the root is one of them.
std::vector<Digest> RecordWriter::keys_from(size_t first) const {
    const size_t n_tokens = save_.tokens.size();
    std::set<size_t> ends{n_tokens};
    for (size_t end = round_up(first, codec::kChunkTokens); end < n_tokens; end += codec::kChunkTokens) {
        ends.insert(end);
    }
    for (const Checkpoint &checkpoint : save_.checkpoints) {
        ends.insert(checkpoint.position);
    }
    std::vector<Digest> keys;
    for (const size_t end : ends) {
        keys.push_back(key_at(end));
    }
    return keys;
}

} // namespace kvseq
