#include "cache/decode.h"

#include "cache/raw_chunk.h"
#include "model/ggml_types.h"

namespace kvseq {
namespace {

// Every chunk has rows in nearly every huge page of a state. Threads that fault on one page at once each clear one.
void touch_pages(const Buffer<uint8_t> &bytes, Pool &pool) {
    constexpr size_t kHugePageBytes = 2 << 20;
    pool.each(bytes.size() / kHugePageBytes, [&](size_t page) {
        volatile uint8_t &byte = bytes[page * kHugePageBytes];
        byte = byte;
    });
}

bool holds_base_of(const store::Match &draft_path, const DraftedChunk &chunk) {
    return std::any_of(draft_path.path.begin(), draft_path.path.end(),
                       [&](const store::Link &link) { return link.id == chunk.base && link.end >= chunk.range.last; });
}

} // namespace

state::Shape draft_kv_shape(const codec::Profile &profile) {
    constexpr uint32_t kF16Bytes = 2;
    state::Shape shape;
    for (const codec::Heads &layer : profile.draft.layers) {
        shape.tensors.push_back({state::kTypeF16, kF16Bytes * layer.n_heads * layer.head_k});
    }
    for (const codec::Heads &layer : profile.draft.layers) {
        shape.tensors.push_back({state::kTypeF16, kF16Bytes * layer.n_heads * layer.head_v});
    }
    return shape;
}

state::Built ChunkDecoder::allocate(Range range, const state::Layout &layout, SeqId sequence, View trailer) const {
    state::Layout of_range = layout.for_range(sequence, tokens_, range.first, range.last);
    of_range.trailer = trailer.copy();
    state::Built built = state::build(of_range);
    add_converter(built.kv);
    return built;
}

state::Built ChunkDecoder::read(const store::Match &path, Range range, const state::Layout &layout, SeqId sequence,
                                View trailer) const {
    const auto holds_first = [&](const store::Link &link) { return link.end > range.first; };
    const size_t first = std::find_if(path.path.begin(), path.path.end(), holds_first)->begin;
    state::Built built = allocate({first, range.last}, layout, sequence, trailer);
    touch_pages(built.bytes, pool_);
    for (const Range &compressed : read_raw_chunks(built.kv, path)) {
        const size_t end = read_compressed_chunks(built.kv, path, compressed);
        if (end == first) {
            return {};
        }
        if (end < compressed.last) {
            state::Built shorter = allocate({first, end}, layout, sequence, trailer);
            shorter.kv.copy_from(built.kv, first, end);
            return shorter;
        }
    }
    return built;
}

// A chunk that has been compressed since the lookup is left, and so is a bad one: loading it deals with the fault.
std::vector<Range> ChunkDecoder::read_raw_chunks(const state::Kv &out, const store::Match &path) const {
    std::vector<store::Link> links;
    for (store::Link link : path.path) {
        link.end = std::min(link.end, out.end());
        if (link.begin >= out.begin && link.begin < link.end) {
            links.push_back(link);
        }
    }
    pool_.each(links.size(), [&](size_t i) {
        check_stop(&stop_);
        store::Link &link = links[i];
        link.is_raw = link.is_raw && read_raw_chunk_into(out, resources_.store.config().record(link.id), link.end);
    });

    std::vector<Range> left;
    for (const store::Link &link : links) {
        if (link.is_raw) {
            continue;
        }
        if (left.empty() || left.back().last != link.begin) {
            left.push_back({link.begin, link.begin});
        }
        left.back().last = link.end;
    }
    return left;
}

size_t ChunkDecoder::read_compressed_chunks(const state::Kv &out, const store::Match &path, Range range) const {
    const LoadedChunks loaded = load_chunks(resources_.store, path, range);
    if (loaded.end() <= range.first) {
        return range.first;
    }
    try {
        decode_into(out, loaded);
    } catch (const Error &error) {
        // Records that each pass the check may still not decode together. If lookups went on finding them, good ones
        // would never be stored in their place.
        if (error.status() == KVSEQ_ERR_FORMAT && check_chunks(resources_, path, {range.first, loaded.end()})) {
            resources_.store.exclude_record(loaded.records.back().header.id);
        }
        throw;
    }
    return loaded.end();
}

// Each profile may predict from another draft model, so this takes one profile's chunks at a time.
void ChunkDecoder::decode_into(const state::Kv &out, const LoadedChunks &loaded) const {
    const std::vector<store::Record> &records = loaded.records;
    const auto is_raw = [&](size_t i) { return records[i].header.coding == store::Coding::raw; };
    size_t first = 0;
    while (first < records.size()) {
        size_t last = first + 1;
        if (is_raw(first)) {
            RawChunk::read(records[first]).copy_to(out, loaded.chunks[first].used_end());
        } else {
            const Digest &profile = records[first].header.profile;
            while (last < records.size() && !is_raw(last) && records[last].header.profile == profile) {
                ++last;
            }
            decode_with_one_profile(out, loaded, first, last);
        }
        first = last;
    }
}

void ChunkDecoder::decode_with_one_profile(const state::Kv &out, const LoadedChunks &loaded, size_t first,
                                           size_t last) const {
    std::vector<codec::ChunkView> chunks;
    std::vector<DraftedChunk> wanted;
    for (size_t i = first; i < last; ++i) {
        const codec::ChunkView &chunk = loaded.chunks[i];
        chunks.push_back(chunk);
        if (chunk.begin >= out.begin) {
            wanted.push_back({{chunk.begin, chunk.begin + chunk.used}, loaded.records[i].header.base});
        }
    }

    const Digest profile_id = loaded.records[first].header.profile;
    const ProfilePointer profile = profile_id && !wanted.empty() ? resources_.profiles.by_id(profile_id) : nullptr;
    if (!profile || profile->draft.layers.empty()) {
        codec::decode(chunks, tokens_, out, resources_.profiles.source(), pool_, /*side_information=*/nullptr, &stop_);
        return;
    }
    const state::Built draft_kv = decode_draft_kv(*profile, wanted);
    const codec::SideInformation side_information{codec::SideInformation::Kind::draft, draft_kv.kv};
    codec::decode(chunks, tokens_, out, resources_.profiles.source(), pool_, &side_information, &stop_);
}

// The path to the last chunk's base nearly always holds the bases of all the others. It does not if the draft model's
// prefix is stored in several variants, so this works backwards, one path at a time.
state::Built ChunkDecoder::decode_draft_kv(const codec::Profile &profile,
                                           const std::vector<DraftedChunk> &chunks) const {
    state::Layout layout;
    layout.shape = draft_kv_shape(profile);
    state::Built draft_kv = state::build(layout.for_range(0, {}, chunks.front().range.first, chunks.back().range.last));

    size_t n_left = chunks.size();
    while (n_left > 0) {
        const DraftedChunk &last_chunk = chunks[n_left - 1];
        const store::Match path = resources_.store.path_through(last_chunk.base);
        require_valid(holds_base_of(path, last_chunk), "a chunk lacks its draft");
        while (n_left > 0 && holds_base_of(path, chunks[n_left - 1])) {
            --n_left;
        }
        const Range range{chunks[n_left].range.first, last_chunk.range.last};

        const LoadedChunks loaded = load_chunks(resources_.store, path, range);
        require_valid(loaded.end() == range.last, "a chunk lacks its draft");
        const state::Built part = state::build(layout.for_range(0, {}, loaded.start_of(range.first), range.last));
        decode_into(part.kv, loaded);
        draft_kv.kv.copy_from(part.kv, range.first, range.last);
    }
    return draft_kv;
}

} // namespace kvseq
