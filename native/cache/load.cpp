#include "cache/load.h"

#include "cache/record_check.h"
#include "store/inventory.h"

namespace kvseq {
namespace {

using ReferencePointer = std::shared_ptr<const codec::DeltaReference>;

bool is_needed_for(Range range, const store::Link &link) {
    return link.end > codec::segment_of(range.first) && link.begin < range.last;
}

struct LoadedChunk {
    store::Record record;
    codec::ChunkView view; // lacks its payload
};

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

// Returns nothing if the chunk, or its reference, cannot be read.
std::optional<LoadedChunk> load_chunk(const store::Store &store, const store::Link &link, size_t last,
                                      DeltaReferences &references) {
    std::optional<store::Record> record = store.read(link.id, check_payload_header);
    if (!record || record->header.end() < link.end) { // it may have been shortened since the lookup
        return std::nullopt;
    }
    codec::ChunkView chunk;
    chunk.begin = link.begin;
    chunk.count = record->header.tokens.size();
    chunk.used = std::min<size_t>(link.end, last) - link.begin;
    chunk.is_independent = record->header.coding == store::Coding::independent;
    // A record also has a base if it was predicted from a draft model's KV. Only a delta's payload names positions.
    if (record->header.base) {
        const codec::Payload payload = codec::Payload::read(record->payload);
        if (payload.base_end != 0) {
            chunk.base = references.load(record->header.base, payload);
            if (!chunk.base) {
                return std::nullopt;
            }
        }
    }
    return LoadedChunk{std::move(*record), std::move(chunk)};
}

bool may_be_predicted_from_parent(const store::Record &record) {
    return record.header.coding == store::Coding::predicted && !codec::is_lossless(record.payload) &&
           record.header.begin % codec::kSegmentTokens != 0;
}

} // namespace

size_t LoadedChunks::start_of(size_t position) const {
    const auto holds_position = [&](const codec::ChunkView &chunk) { return chunk.begin + chunk.used > position; };
    return std::find_if(chunks.begin(), chunks.end(), holds_position)->begin;
}

// This reads from the last chunk to the first. A chunk is compressed after those that it is predicted from, so in that
// order it meets them compressed too, whatever another process is doing to the path.
LoadedChunks load_chunks(const store::Store &store, const store::Match &path, Range range) {
    std::vector<LoadedChunk> last_first;
    DeltaReferences references(store);
    for (auto link = path.path.rbegin(); link != path.path.rend(); ++link) {
        if (!is_needed_for(range, *link)) {
            continue;
        }
        const bool is_history = !last_first.empty() && may_be_predicted_from_parent(last_first.back().record);
        if (link->end <= range.first && !last_first.empty() && !is_history) {
            break;
        }
        std::optional<LoadedChunk> chunk = load_chunk(store, *link, range.last, references);
        if (!chunk || (is_history && chunk->record.header.coding == store::Coding::raw)) {
            last_first.clear();
        }
        if (chunk) {
            last_first.push_back(std::move(*chunk));
        }
    }

    LoadedChunks loaded;
    for (auto chunk = last_first.rbegin(); chunk != last_first.rend(); ++chunk) {
        loaded.records.push_back(std::move(chunk->record));
        chunk->view.payload = loaded.records.back().payload;
        loaded.chunks.push_back(std::move(chunk->view));
    }
    return loaded;
}

std::optional<LoadedChunks> load_history(const store::Store &store, const store::Match &path) {
    const size_t length = path.length();
    if (codec::segment_of(length) == length || path.path.back().is_raw) {
        return LoadedChunks();
    }
    LoadedChunks history = load_chunks(store, path, {length, length});
    if (history.end() != length || history.records.back().header.coding == store::Coding::raw) {
        return std::nullopt;
    }
    return history;
}

store::Coding coding_of(const codec::EncodedChunk &chunk, bool has_history) {
    const bool is_implied = chunk.begin % codec::kSegmentTokens == 0 || codec::is_lossless(chunk.payload);
    return has_history || is_implied ? store::Coding::predicted : store::Coding::independent;
}

ReferencePointer load_delta_reference(const store::Store &store, const store::Match &path, uint32_t first) {
    for (const store::Link &link : path.path) {
        if (link.base || link.is_raw) {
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
