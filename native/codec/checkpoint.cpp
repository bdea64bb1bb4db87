#include "codec/checkpoint.h"

#include "codec/lossless/byte_codec.h"

#include <algorithm>

namespace kvseq::codec {

// ---- The format and the decoder. docs/format.md fixes them. ----

namespace {

// Opaque bytes are coded in blocks of this size, which threads can share out.
constexpr size_t kOpaqueBlockBytes = size_t{1} << 20;
// The most positions in a window's chunk. Each stands alone, so that it can be dropped once the window has passed it.
constexpr uint32_t kWindowChunkTokens = 128;

size_t opaque_block_bytes(size_t total_bytes, size_t block) {
    return std::min(kOpaqueBlockBytes, total_bytes - block * kOpaqueBlockBytes);
}

// A checkpoint that has been parsed, but not decoded. It points into the coded bytes.
struct ParsedCheckpoint {
    // The coded opaque bytes: all of the checkpoint, or what follows its window.
    View opaque;
    state::Layout window_layout;
    // There are none without a window. The first may start before the window does.
    std::vector<ChunkView> window_chunks;
};

ParsedCheckpoint parse_checkpoint(View coded) {
    Reader in(coded);
    ParsedCheckpoint checkpoint;
    checkpoint.opaque = in.block();
    if (in.left() == 0) {
        return checkpoint;
    }

    state::Layout &layout = checkpoint.window_layout;
    layout = state::Layout::read(in);
    layout.begin = in.varint(INT32_MAX);
    const uint32_t n_before_window = in.varint(std::min(layout.begin, kWindowChunkTokens - 1));
    const uint32_t end = layout.begin + layout.n_tokens;
    uint32_t position = layout.begin - n_before_window;
    while (position < end) {
        ChunkView &chunk = checkpoint.window_chunks.emplace_back();
        chunk.begin = position;
        chunk.count = in.varint(std::min(kWindowChunkTokens, end - position));
        require_valid(chunk.count > 0, "an empty chunk of a sliding window");
        chunk.used = chunk.count;
        chunk.payload = in.block();
        position += chunk.count;
    }
    return checkpoint;
}

Buffer<uint8_t> decode_opaque(View coded, Pool &pool, const std::atomic<bool> *stop) {
    // The blocks are found before the memory is taken, so that a damaged size fails early.
    Reader in(coded);
    const size_t size = in.varint(state::kMaxStateBytes);
    std::vector<View> blocks;
    while (blocks.size() < ceil_div(size, kOpaqueBlockBytes)) {
        blocks.push_back(in.block());
    }
    Buffer<uint8_t> data(size);
    pool.each(blocks.size(), [&](size_t block) {
        check_stop(stop);
        decode_bytes(blocks[block], &data[block * kOpaqueBlockBytes], opaque_block_bytes(size, block));
    });
    return data;
}

// A window's chunk names the model's profile, but is coded with the window's profile inside that one.
// The result refers to `profiles`.
ProfileSource window_profiles(const ProfileSource &profiles) {
    return [&profiles](const Digest &id) {
        const std::shared_ptr<const Profile> profile = profiles(id);
        require_valid(profile->window != nullptr, "a profile has no maps for a window");
        // This pointer keeps the whole profile alive.
        return std::shared_ptr<const Profile>(profile, profile->window.get());
    };
}

// Builds an empty state that has room for all the positions of the window's chunks.
state::Built build_for_window_chunks(const ParsedCheckpoint &checkpoint) {
    state::Layout layout = checkpoint.window_layout;
    layout.extras = state::Extras::none;
    const uint32_t begin = checkpoint.window_chunks.front().begin;
    const uint32_t end = layout.begin + layout.n_tokens;
    return state::build(layout.for_range(/*id=*/0, /*tokens=*/{}, begin, end));
}

} // namespace

Buffer<uint8_t> decode_checkpoint(View coded, const Tokens &tokens, const ProfileSource &profiles,
                                  const state::Converter *converter, Pool &pool, const std::atomic<bool> *stop) {
    ParsedCheckpoint checkpoint = parse_checkpoint(coded);
    Buffer<uint8_t> opaque = decode_opaque(checkpoint.opaque, pool, stop);
    const std::vector<ChunkView> &chunks = checkpoint.window_chunks;
    if (chunks.empty()) {
        return opaque;
    }

    // The first chunk may start before the window, so the chunks are decoded aside, and the window's part is copied.
    state::Built decoded = build_for_window_chunks(checkpoint);
    decoded.kv.converter = converter;
    pool.each(chunks.size(), [&](size_t i) {
        Pool this_thread(1);
        decode({chunks[i]}, tokens, decoded.kv, window_profiles(profiles), this_thread, /*side_information=*/nullptr,
               stop);
    });

    checkpoint.window_layout.trailer = opaque.view().copy();
    state::Built window = state::build(checkpoint.window_layout);
    window.kv.copy_from(decoded.kv, window.kv.begin, window.kv.end());
    return std::move(window.bytes);
}

void verify_checkpoint(View coded, const ProfileSource &profiles) {
    const ParsedCheckpoint checkpoint = parse_checkpoint(coded);
    Pool this_thread(1);
    decode_opaque(checkpoint.opaque, this_thread, /*stop=*/nullptr);
    for (const ChunkView &chunk : checkpoint.window_chunks) {
        check(chunk, checkpoint.window_layout.shape.token_bytes(), window_profiles(profiles));
    }
}

Digest profile_of_checkpoint(View coded) {
    const ParsedCheckpoint checkpoint = parse_checkpoint(coded);
    for (const ChunkView &chunk : checkpoint.window_chunks) {
        const Digest id = profile_of(chunk.payload);
        if (id) {
            return id;
        }
    }
    return {};
}

bool is_lossless_checkpoint(View coded) { return parse_checkpoint(coded).window_chunks.empty(); }

// ---- The encoder. It is free to choose whether a window is lossy, where its chunks end, and which it reuses. ----

namespace {

Bytes encode_opaque(View data, Pool &pool) {
    constexpr size_t kPeriod = sizeof(float); // Recurrent state is f32, and this period suits f16 as well.
    std::vector<Bytes> blocks(ceil_div(data.size, kOpaqueBlockBytes));
    pool.each(blocks.size(), [&](size_t block) {
        const View bytes(data.data + block * kOpaqueBlockBytes, opaque_block_bytes(data.size, block));
        blocks[block] = encode_bytes(bytes, kPeriod);
    });
    Writer out;
    out.varint(data.size);
    for (Bytes &block : blocks) {
        out.block(block);
        block = Bytes();
    }
    return std::move(out.bytes);
}

// Gives the parameters for a window, which are lossless unless it is to be coded as attention is.
EncodeParams params_for_window(const state::Kv &window, const EncodeParams &sequence_params) {
    // A profile has a step of 0 for a level that only lossless coding meets.
    const bool is_calibrated_lossless = sequence_params.profile && sequence_params.step == 0;
    EncodeParams params;
    if (!sequence_params.window_geometry || is_calibrated_lossless) {
        return params;
    }
    // A chosen KL needs a profile, which the window may lack. With one, `step` decides the error in any case.
    params.level = sequence_params.level == Level::kl ? Level::high : sequence_params.level;
    if (sequence_params.profile) {
        params.profile = sequence_params.profile->window;
    }
    params.step = sequence_params.step;
    params.geometry = sequence_params.window_geometry(window.shape);
    return params;
}

// Gives the chunks of an earlier checkpoint that the window can start with, or none.
std::vector<ChunkView> find_reusable_chunks(View earlier, const state::Kv &window, const EncodeParams &params) {
    const Digest profile_id = params.profile ? params.profile->id : Digest();
    if (earlier.size == 0 || profile_of_checkpoint(earlier) != profile_id) {
        return {};
    }
    const ParsedCheckpoint checkpoint = parse_checkpoint(earlier);
    if (checkpoint.window_layout.shape != window.shape) {
        return {};
    }
    std::vector<ChunkView> chunks;
    for (const ChunkView &chunk : checkpoint.window_chunks) {
        const uint32_t chunk_end = chunk.begin + chunk.count;
        if (chunk_end > window.begin && chunk_end <= window.end()) {
            chunks.push_back(chunk);
        }
    }
    if (chunks.empty() || chunks.front().begin > window.begin) {
        return {};
    }
    return chunks;
}

// Codes the window from position `first` on, in chunks that end at multiples of kWindowChunkTokens.
std::vector<EncodedChunk> encode_window_chunks(const state::Kv &window, const Tokens &tokens, uint32_t first,
                                               EncodeParams params, Pool &pool) {
    if (first >= window.end()) {
        return {};
    }
    params.ends = {first, window.end()};
    const uint32_t aligned_first = first / kWindowChunkTokens * kWindowChunkTokens;
    std::vector<EncodedChunk> chunks(ceil_div(window.end() - aligned_first, kWindowChunkTokens));
    pool.each(chunks.size(), [&](size_t i) {
        const auto aligned_begin = static_cast<uint32_t>(aligned_first + i * kWindowChunkTokens);
        const uint32_t begin = std::max(aligned_begin, first);
        const uint32_t end = std::min(aligned_begin + kWindowChunkTokens, window.end());
        Pool this_thread(1);
        chunks[i] = encode(window, tokens, /*earlier=*/{}, begin, end, params, this_thread).front();
    });
    return chunks;
}

void write_window(Writer &out, const state::Parsed &window, const Tokens &tokens, const EncodeParams &params,
                  View earlier, Pool &pool) {
    const state::Kv &kv = *window.kv;
    std::vector<ChunkView> chunks = find_reusable_chunks(earlier, kv, params);
    const uint32_t first_new = chunks.empty() ? kv.begin : chunks.back().begin + chunks.back().count;
    const std::vector<EncodedChunk> new_chunks = encode_window_chunks(kv, tokens, first_new, params, pool);
    for (const EncodedChunk &chunk : new_chunks) {
        chunks.push_back(chunk.view());
    }

    window.layout.write(out);
    out.varint(kv.begin);
    out.varint(kv.begin - chunks.front().begin);
    for (const ChunkView &chunk : chunks) {
        out.varint(chunk.count);
        out.block(chunk.payload);
    }
}

} // namespace

Bytes encode_checkpoint(View bytes, const state::Parsed &window, const Tokens &tokens,
                        const EncodeParams &sequence_params, View earlier, Pool &pool) {
    const EncodeParams params = window.kv ? params_for_window(*window.kv, sequence_params) : EncodeParams();
    Writer out;
    if (window.kv && params.is_lossy(*window.kv)) {
        out.block(encode_opaque(window.layout.trailer, pool));
        write_window(out, window, tokens, params, earlier, pool);
    } else {
        out.block(encode_opaque(bytes, pool));
    }
    return std::move(out.bytes);
}

} // namespace kvseq::codec
