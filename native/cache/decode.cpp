#include "cache/decode.h"

#include "model/ggml_types.h"

namespace kvseq {
namespace {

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

state::Built ChunkDecoder::decode(const LoadedChunks &loaded, size_t first, const state::Layout &layout, SeqId sequence,
                                  View trailer) const {
    state::Layout of_range = layout.for_range(sequence, tokens_, loaded.start_of(first), loaded.end());
    of_range.trailer = trailer.copy();
    state::Built built = state::build(of_range);
    add_converter(built.kv);
    decode_into(built.kv, loaded);
    return built;
}

// Each profile may predict from another draft model, so this takes one profile's chunks at a time.
void ChunkDecoder::decode_into(const state::Kv &out, const LoadedChunks &loaded) const {
    const std::vector<store::Record> &records = loaded.records;
    size_t first = 0;
    while (first < records.size()) {
        size_t last = first + 1;
        while (last < records.size() && records[last].header.profile == records[first].header.profile) {
            ++last;
        }
        decode_with_one_profile(out, loaded, first, last);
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
