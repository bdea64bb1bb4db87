#include "cache/save_chunks.h"

#include "base/media.h"
#include "cache/decode.h"
#include "cache/shorten.h"
#include "codec/common/alignment.h"
#include "model/ggml_types.h"
#include "store/branches.h"
#include "store/inventory.h"
#include "store/removal.h"

namespace kvseq {
namespace {

using Records = RecordWriter::Records;

// Raw chunks are copied and written this many bytes at a time, or one at a time if they are larger.
constexpr uint64_t kRawBatchBytes = 32 << 20;

// The stored path that new chunks go on from.
struct StoredPrefix {
    store::Match path;
    bool is_continued_raw = false;
    LoadedChunks history; // from which the new ones are predicted, if they are compressed
};

// What a batch is predicted from besides that history: a near-duplicate, or a draft model's KV, or neither.
struct Bases {
    Digest delta_reference;  // the last chunk that is read of the near-duplicate
    store::Match draft_path; // the draft model's chunks for the same tokens

    // The record that a chunk needs in order to be decoded; zero if it needs none.
    Digest needed_by(const codec::EncodedChunk &chunk) const {
        const uint32_t last_position = chunk.begin + chunk.count - 1;
        for (const store::Link &link : draft_path.path) {
            if (link.end > last_position) {
                return link.id;
            }
        }
        const bool is_delta = codec::Payload::read(chunk.payload).base_end != 0;
        return is_delta ? delta_reference : Digest();
    }
};

class ChunkSaver {
  public:
    ChunkSaver(const RecordWriter &writer, Pool &pool)
        : writer_(writer), cache_(writer.cache()), save_(writer.save()), pool_(pool),
          kv_(parse_attention(save_, cache_.format())) {}

    uint32_t first_new_position() const { return first_new_position_; }

    // At `replay`, and for a model with no attention cache, one record holds all the new tokens and no KV.
    Records tokens_only_record(const Digest &root) {
        const store::Match stored = writer_.stored_path(root, save_.tokens);
        if (stored.length() == save_.tokens.size()) {
            return {};
        }
        first_new_position_ = std::min(first_new_position_, stored.length());
        store::Record record;
        record.header.level = Level::replay;
        writer_.place(record, parent_after(root, stored), stored.length(), save_.tokens.size());
        return {record};
    }

    Records next_batch(const Digest &root) {
        const std::optional<StoredPrefix> stored = load_stored_prefix(root);
        if (!stored) {
            return {};
        }
        first_new_position_ = std::min(first_new_position_, stored->path.length());
        Records records = stored->is_continued_raw ? raw_batch(root, stored->path) : compressed_batch(root, *stored);
        last_offered_ = records.back().header.id;
        return records;
    }

  private:
    Records raw_batch(const Digest &root, const store::Match &stored) const {
        RawChunk::Description description = cache_.describe_raw_chunks();
        description.ends = likely_ends(/*first=*/0);
        Records records;
        Digest parent = parent_after(root, stored);
        uint64_t bytes = 0;
        for (const codec::ChunkRange &range : codec::cut_into_chunks(stored.length(), save_.tokens.size())) {
            store::Record &record = records.emplace_back();
            record.header.coding = store::Coding::raw;
            record.payload = RawChunk::write(description, *kv_, range.begin, range.count);
            complete(record, parent, range.begin, range.count);
            parent = record.header.id;
            bytes += record.payload.size();
            if (bytes + record.payload.size() > kRawBatchBytes) {
                break;
            }
        }
        return records;
    }

    Records compressed_batch(const Digest &root, const StoredPrefix &stored) const {
        Range batch;
        batch.first = stored.path.length();
        batch.last = std::min(save_.tokens.size(), round_up(batch.first + 1, kBatchTokens));

        codec::EncodeParams params = cache_.encode_params();
        params.ends = likely_ends(std::min<size_t>(first_new_position_, save_.first_new));
        const Bases bases = choose_bases(root, stored.path, batch, params);
        state::Built draft_kv;
        codec::SideInformation side_information;
        if (bases.draft_path.length() > 0) {
            batch.last = bases.draft_path.length();
            const ChunkDecoder decoder(cache_.resources(), save_.tokens, pool_, writer_.stop());
            draft_kv = decoder.decode_draft_kv(*params.profile, {{batch, bases.draft_path.path.back().id}});
            side_information.kv = draft_kv.kv;
            params.side_information = &side_information;
        }
        if (!params.profile && params.is_lossy(*kv_) && save_.can_calibrate) {
            suggest_calibration(writer_.store(), cache_.identity().profile_key());
        }
        return make_records(encode(stored, batch, params, bases), root, stored, bases);
    }

    // If the tier cannot hold all the tokens from there on, the first of them would be compressed at once anyway.
    bool goes_to_raw_tier(size_t first) const {
        const uint64_t bytes = (save_.tokens.size() - first) * kv_->shape.token_bytes();
        return writer_.may_store_raw() && store::RawTier::of(writer_.store()).could_hold(bytes);
    }

    // If a path ends within a medium's name, its last rows may be those of another medium whose name starts alike.
    // Nothing may go on from them, and no lookup could get past them, so this removes them. Returns whether it did.
    bool remove_partial_name(store::Match path) const {
        const size_t first = outside_media(save_.tokens, path.length());
        const size_t n_matched = path.length() - first;
        if (n_matched == 0 || n_matched >= kNameTokens || path.path.back().id == last_offered_) {
            return false;
        }
        path.cut(first + 1);
        store::remove(writer_.store(), path.path.back().id, path.length(), shorten_chunk);
        return true;
    }

    // Returns nothing if there is nothing to add to it.
    std::optional<StoredPrefix> load_stored_prefix(const Digest &root) const {
        // Reading removes a damaged record, so the next try finds a shorter path.
        for (int n_retries = 0; n_retries <= RecordWriter::kMaxRetries; ++n_retries) {
            StoredPrefix stored;
            stored.path = writer_.stored_path(root, save_.tokens);
            if (remove_partial_name(stored.path)) {
                continue;
            }
            const size_t n_stored = stored.path.length();
            if (n_stored == save_.tokens.size() || !kv_) {
                return std::nullopt;
            }
            if (n_stored < kv_->begin) {
                return std::nullopt; // what the copy goes on from has been evicted since
            }
            stored.is_continued_raw = goes_to_raw_tier(n_stored);
            if (stored.is_continued_raw || cache_.chunk_level() == Level::lossless) {
                return stored; // such chunks are predicted from no others
            }
            if (std::optional<LoadedChunks> history = load_history(cache_.store(), stored.path)) {
                stored.history = std::move(*history);
                return stored;
            }
        }
        fail(KVSEQ_ERR_IO, "the entries that it continues cannot be read");
    }

    // A new chat goes on from the system prompt, a repeat from the prompt, and the next turn from the answer.
    std::vector<uint32_t> likely_ends(uint32_t first) const {
        constexpr uint32_t kMinTokensBeforeLastEnd = 8;
        const auto n_tokens = static_cast<uint32_t>(std::max(save_.tokens.size(), save_.n_prompt));
        std::vector<uint32_t> ends{first};
        for (const uint32_t end : {save_.first_message_end(), static_cast<uint32_t>(save_.n_prompt)}) {
            if (end > ends.back() && end + kMinTokensBeforeLastEnd <= n_tokens) {
                ends.push_back(end);
            }
        }
        ends.push_back(n_tokens);
        return ends;
    }

    // This changes `params` to match what it chooses.
    Bases choose_bases(const Digest &root, const store::Match &stored, Range batch, codec::EncodeParams &params) const {
        Bases bases;
        if (cache_.chunk_level() == Level::lossless || !writer_.may_use_bases() ||
            first_medium(save_.tokens) < batch.last) {
            return bases;
        }
        if (cache_.resources().options.makes_deltas && params.is_lossy(*kv_)) {
            bases.delta_reference = choose_delta_reference(root, stored, batch, params);
        }
        if (!bases.delta_reference && save_.draft_cache) {
            bases.draft_path = choose_draft_path(batch, params);
        }
        return bases;
    }

    // Finds the stored sequence that aligns best with the batch. Returns the last chunk that is read of it, or zero.
    Digest choose_delta_reference(const Digest &root, const store::Match &stored, Range batch,
                                  codec::EncodeParams &params) const {
        const store::Store &store = writer_.store();
        const Digest profile = params.profile ? params.profile->id : Digest();
        codec::Alignment best;
        store::Match best_path;
        for (const store::Match &other :
             store::neighbours(store, root, stored, params.level, batch.last + codec::kChunkTokens)) {
            const codec::Alignment alignment =
                codec::align(save_.tokens, batch.first, batch.last, store::tokens_of(store, other.path));
            const bool is_coded_alike = other.path.back().profile == profile && other.path.back().level == params.level;
            if (is_coded_alike && alignment.n_aligned > best.n_aligned) {
                best = alignment;
                best_path = other;
            }
        }
        if (best.n_aligned == 0) {
            return {};
        }
        best_path.cut(best.base_end);
        params.base = load_delta_reference(cache_.store(), best_path, best.base_begin);
        return params.base ? best_path.path.back().id : Digest();
    }

    // The draft model's stored path, if it reaches into the batch and there is a profile that reads it.
    store::Match choose_draft_path(Range batch, codec::EncodeParams &params) const {
        const PrefixCache &draft_cache = *save_.draft_cache;
        store::Match path;
        if (const std::optional<Digest> root = draft_cache.root().find(writer_.store())) {
            path = draft_cache.match(*root, prefix_of(save_.tokens, batch.last), draft_cache.chunk_level());
        }
        for (const store::Link &link : path.path) {
            if (link.is_raw && link.end > batch.first) { // Its values will change when it is compressed.
                path.cut(link.begin);
                break;
            }
        }
        const std::vector<Digest> keys = cache_.identity().profile_keys(draft_cache.identity().weights);
        codec::EncodeParams with_draft = params;
        use_profile(with_draft, cache_.resources().profiles.current(keys));
        if (path.length() <= batch.first || !with_draft.profile || !with_draft.is_lossy(*kv_)) {
            return {};
        }
        const std::optional<state::Layout> &draft_layout = draft_cache.format().attention;
        if (!draft_layout || draft_layout->shape != draft_kv_shape(*with_draft.profile)) {
            return {};
        }
        params = std::move(with_draft);
        return path;
    }

    std::vector<codec::EncodedChunk> encode(const StoredPrefix &stored, Range batch, const codec::EncodeParams &params,
                                            const Bases &bases) const {
        try {
            return codec::encode(*kv_, save_.tokens, stored.history.chunks, batch.first, batch.last, params, pool_,
                                 &writer_.stop());
        } catch (const Error &error) {
            // The encoder decodes what it predicts from. Have whichever of those records is damaged removed.
            CacheResources &resources = cache_.resources();
            if (error.status() == KVSEQ_ERR_FORMAT &&
                check_chunks(resources, stored.path, {batch.first, batch.first})) {
                check_chunks(resources, writer_.store().path_through(bases.delta_reference), {0, SIZE_MAX});
            }
            throw;
        }
    }

    Records make_records(std::vector<codec::EncodedChunk> chunks, const Digest &root, const StoredPrefix &stored,
                         const Bases &bases) const {
        Records records;
        Digest parent = parent_after(root, stored.path);
        for (codec::EncodedChunk &chunk : chunks) {
            store::Record record;
            record.header.coding = coding_of(chunk, !records.empty() || !stored.history.chunks.empty());
            record.header.profile = codec::profile_of(chunk.payload);
            record.header.base = bases.needed_by(chunk);
            record.payload = std::move(chunk.payload);
            complete(record, parent, chunk.begin, chunk.count);
            parent = record.header.id;
            records.push_back(std::move(record));
        }
        return records;
    }

    void complete(store::Record &record, const Digest &parent, uint32_t begin, uint32_t count) const {
        // Even a chunk that is stored exactly may have been computed on lossy KV that this session restored.
        record.header.level = cache_.chunk_level();
        record.header.raw_bytes = count * kv_->shape.token_bytes();
        writer_.place(record, parent, begin, begin + count);
    }

    const RecordWriter &writer_;
    const PrefixCache &cache_;
    const Save &save_;
    Pool &pool_;
    const std::optional<state::Kv> kv_;
    uint32_t first_new_position_ = UINT32_MAX;
    Digest last_offered_; // the last record of the last batch
};

} // namespace

std::optional<state::Kv> parse_attention(const Save &save, const StateFormat &format) {
    if (save.attention.size() == 0) {
        return std::nullopt;
    }
    const state::Shape &shape = format.attention->shape;
    std::optional<state::Kv> kv = state::parse_as(save.attention.view(), *format.attention).kv;
    if (!kv || kv->shape != shape || kv->end() < save.tokens.size()) {
        fail(KVSEQ_ERR_LLAMA, "the sequence has gaps or repeated positions");
    }
    add_converter(*kv);
    return kv;
}

uint32_t save_chunks(RecordWriter &writer, Pool &pool) {
    ChunkSaver saver(writer, pool);
    if (writer.cache().chunk_level() == Level::replay) {
        writer.append_all([&](const Digest &root) { return saver.tokens_only_record(root); });
    } else {
        writer.append_all([&](const Digest &root) { return saver.next_batch(root); });
    }
    return saver.first_new_position();
}

} // namespace kvseq
