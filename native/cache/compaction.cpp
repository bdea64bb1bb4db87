#include "cache/compaction.h"

#include "cache/load.h"
#include "cache/raw_chunk.h"
#include "cache/record_check.h"
#include "model/ggml_types.h"
#include "store/inventory.h"

#include <cmath>

namespace kvseq {
namespace {

// Cuts a path into the runs of chunks that can be encoded together.
std::vector<std::vector<store::Row>> cut_into_batches(const std::vector<store::Row> &path) {
    std::vector<std::vector<store::Row>> batches;
    for (size_t i = 0; i < path.size(); ++i) {
        const store::Row &row = path[i];
        const bool continues_batch =
            i > 0 && row.begin == path[i - 1].end && row.level == path[i - 1].level && row.begin % kBatchTokens != 0;
        if (!continues_batch) {
            batches.emplace_back();
        }
        batches.back().push_back(row);
    }
    return batches;
}

// A batch's raw chunks, gathered into one state.
struct RawBatch {
    std::vector<store::Header> headers;
    RawChunk::Description description;
    state::Built state;

    // This stops short at a chunk that is no longer as its row says.
    RawBatch(const store::Store &store, const std::vector<store::Row> &rows) {
        for (const store::Row &row : rows) {
            const std::optional<store::Record> record = store.read(row.id, check_payload_header);
            if (!record || record->header.coding != store::Coding::raw || record->header.end() != row.end) {
                break;
            }
            const RawChunk chunk = RawChunk::read(*record);
            if (headers.empty()) {
                description = chunk.description;
                state::Layout layout;
                layout.shape = description.shape;
                state = state::build(layout.for_range(0, {}, row.begin, rows.back().end));
                add_converter(state.kv);
            }
            chunk.copy_to(state.kv, row.end);
            headers.push_back(record->header);
        }
    }
};

codec::EncodeParams params_for(const RawBatch &batch, Profiles &profiles) {
    codec::EncodeParams params;
    params.level = batch.headers.front().level;
    params.geometry = batch.description.geometry;
    for (const store::Header &header : batch.headers) {
        params.cuts.push_back(header.end());
    }
    if (params.level != Level::lossless) {
        use_profile(params, profiles.newest_in_folder(batch.description.profile_keys));
    }
    return params;
}

} // namespace

void Compactor::compress(std::vector<store::Row> chunks, const std::function<void(uint64_t)> &on_chunk) const {
    compress_paths(std::move(chunks), /*cold_before=*/HUGE_VAL, [&](const Batch &batch) {
        for (const store::Row &row : batch) {
            if (on_chunk) {
                on_chunk(row.bytes);
            }
        }
        return true;
    });
}

bool Compactor::compress_until(const std::function<bool(const store::RawTier &)> &is_enough) const {
    bool is_done = is_enough(store::RawTier::of(store_));
    if (!is_done) {
        std::vector<store::Row> chunks;
        store_.query([&](store::Index &index) { chunks = index.raw_chunks(); });
        compress_paths(std::move(chunks), /*cold_before=*/0, [&](const Batch &) {
            is_done = is_enough(store::RawTier::of(store_));
            return !is_done;
        });
    }
    return is_done;
}

void Compactor::make_room_for(uint64_t record_bytes) const {
    compress_until([&](const store::RawTier &tier) { return !tier.is_in_the_way_of(record_bytes); });
}

void Compactor::compress_paths(std::vector<store::Row> chunks, double cold_before,
                               const std::function<bool(const Batch &)> &goes_on_after) const {
    while (!chunks.empty()) {
        const std::vector<store::Row> path = store::coldest_path(chunks, cold_before);
        const std::vector<uint32_t> ends = likely_ends(path);
        for (const Batch &batch : cut_into_batches(path)) {
            compress_batch(batch, ends);
            if (!goes_on_after(batch)) {
                return;
            }
        }
        std::set<Digest> done;
        for (const store::Row &row : path) {
            done.insert(row.id);
        }
        const auto is_done = [&](const store::Row &row) { return done.count(row.id) > 0; };
        chunks.erase(std::remove_if(chunks.begin(), chunks.end(), is_done), chunks.end());
    }
}

// Returns EncodeParams::ends for a path. A chat has gone on from the ends of its earlier turns, so it is coded as if it
// had been saved at once. Only checkpoints keep theirs, since a restore can stop nowhere else.
std::vector<uint32_t> Compactor::likely_ends(const std::vector<store::Row> &path) const {
    std::set<uint32_t> ends{path.front().begin};
    const std::optional<store::Record> last = store_.read(path.back().id, check_payload_header);
    if (last && last->header.coding == store::Coding::raw) {
        const std::vector<uint32_t> of_last_save = RawChunk::read(*last).description.ends;
        ends.insert(of_last_save.begin(), of_last_save.end());
    }
    store_.query([&](store::Index &index) {
        for (const store::Row &row : path) {
            for (const store::Row &checkpoint : index.checkpoints(row.id, row.end, Level::replay)) {
                ends.insert(checkpoint.begin);
            }
        }
    });
    ends.insert(std::max(*ends.rbegin(), path.back().end));
    return {ends.find(path.front().begin), ends.end()};
}

void Compactor::compress_batch(const Batch &batch, const std::vector<uint32_t> &ends) const {
    check_stop(&stop_);
    const RawBatch raw(store_, batch);
    if (raw.headers.empty()) {
        return;
    }
    const uint32_t begin = raw.headers.front().begin;
    const uint32_t end = raw.headers.back().end();
    store::Match path = store_.path_to(raw.headers.back().id, end);
    const Tokens tokens = store::tokens_of(store_, path.path);
    if (tokens.size() != end) {
        return;
    }
    path.cut(begin);

    codec::EncodeParams params = params_for(raw, resources_.profiles);
    params.ends = ends;
    if (!params.profile && params.is_lossy(raw.state.kv) && !raw.description.profile_keys.empty()) {
        suggest_calibration(store_, raw.description.profile_keys.front());
    }
    const LoadedChunks history = load_history(store_, path).value_or(LoadedChunks());
    std::vector<codec::EncodedChunk> chunks;
    try {
        chunks = codec::encode(raw.state.kv, tokens, history.chunks, begin, end, params, pool_, &stop_);
    } catch (const Error &error) {
        if (error.status() != KVSEQ_ERR_FORMAT) {
            throw;
        }
        store_.warn_once(join("not compressed: ", error.what()));
        check_chunks(resources_, path, {begin, begin}); // which has a damaged one removed
        return;
    }

    std::vector<store::Record> records;
    for (size_t i = 0; i < chunks.size(); ++i) {
        store::Header header = raw.headers.at(i);
        header.coding = coding_of(chunks[i], /*has_history=*/i > 0 || !history.chunks.empty());
        header.profile = codec::profile_of(chunks[i].payload);
        records.push_back({std::move(header), std::move(chunks[i].payload)});
    }
    store::replace_raw_chunks(store_, records);
}

} // namespace kvseq
