#include "cache/load.h"

#include "cache/record_check.h"
#include "store/inventory.h"

namespace kvseq {
namespace {

using ReferencePointer = std::shared_ptr<const codec::DeltaReference>;

bool is_needed_for(Range range, const store::Link &link) {
    return link.end > codec::segment_of(range.first) && link.begin < range.last;
}

// The chunks of one save share their reference, so each is loaded once.
class DeltaReferences {
  public:
    explicit DeltaReferences(const store::Store &store) : store_(store) {}

    // Returns null if it cannot be read. `last_chunk` holds the reference's last position.
    ReferencePointer load(const Digest &last_chunk, const codec::Payload &delta) {
        ReferencePointer &reference = loaded_[{last_chunk, delta.base_begin, delta.base_end}];
        if (!reference) {
            reference = load_delta_reference(store_, store_.path_to(last_chunk, delta.base_end), delta.base_begin);
        }
        return reference;
    }

  private:
    const store::Store &store_;
    std::map<std::tuple<Digest, uint32_t, uint32_t>, ReferencePointer> loaded_;
};

} // namespace

size_t LoadedChunks::start_of(size_t position) const {
    const auto holds_position = [&](const codec::ChunkView &chunk) { return chunk.begin + chunk.used > position; };
    return std::find_if(chunks.begin(), chunks.end(), holds_position)->begin;
}

LoadedChunks load_chunks(const store::Store &store, const store::Match &path, Range range) {
    LoadedChunks loaded;
    DeltaReferences references(store);
    for (const store::Link &link : path.path) {
        if (!is_needed_for(range, link)) {
            continue;
        }
        std::optional<store::Record> record = store.read(link.id, check_payload_header);
        if (!record || record->header.end() < link.end) { // it may have been shortened since the lookup
            break;
        }
        codec::ChunkView chunk;
        chunk.begin = link.begin;
        chunk.count = record->header.tokens.size();
        chunk.used = std::min<size_t>(link.end, range.last) - link.begin;
        // A record also has a base if it was predicted from a draft model's KV. Only a delta's payload names positions.
        if (record->header.base) {
            const codec::Payload payload = codec::Payload::read(record->payload);
            if (payload.base_end != 0) {
                chunk.base = references.load(record->header.base, payload);
                if (!chunk.base) {
                    break;
                }
            }
        }
        loaded.records.push_back(std::move(*record));
        chunk.payload = loaded.records.back().payload;
        loaded.chunks.push_back(std::move(chunk));
    }
    return loaded;
}

ReferencePointer load_delta_reference(const store::Store &store, const store::Match &path, uint32_t first) {
    for (const store::Link &link : path.path) {
        if (link.base) {
            return nullptr;
        }
    }
    const size_t length = path.length();
    const auto loaded = std::make_shared<const LoadedChunks>(load_chunks(store, path, {first, length}));
    Tokens tokens = store::tokens_of(store, path.path);
    if (length == 0 || tokens.size() != length || loaded->end() != length) {
        return nullptr;
    }
    return std::make_shared<const codec::DeltaReference>(
        codec::DeltaReference{std::move(tokens), loaded->chunks, /*storage=*/loaded});
}

bool check_chunks(CacheResources &resources, const store::Match &path, Range range) {
    std::vector<Digest> needed;
    std::set<Digest> bases;
    for (const store::Link &link : path.path) {
        if (is_needed_for(range, link)) {
            needed.push_back(link.id);
            bases.insert(link.base);
        }
    }
    for (const Digest &base : bases) {
        for (const store::Link &link : resources.store.path_through(base).path) {
            needed.push_back(link.id);
        }
    }
    const store::PayloadCheck check = record_check(resources.profiles);
    for (const Digest &id : needed) {
        if (!resources.store.read(id, check)) {
            return false;
        }
    }
    return true;
}

} // namespace kvseq
