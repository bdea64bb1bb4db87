#include "codec/checkpoint.h"

#include "codec/lossless/lossless.h"

namespace kvseq::codec {
namespace {

constexpr size_t kOpaqueBlock = size_t{1} << 20;
// A window's chunks end at multiples of this. Each stands alone, so that it can go when the window has passed it.
constexpr uint32_t kPieceTokens = 128;

Bytes encode_opaque(View data, Pool &pool) {
    std::vector<Bytes> blocks(count_of(data.size, kOpaqueBlock));
    pool.each(blocks.size(), [&](size_t i) {
        blocks[i] =
            encode_bytes({data.data + i * kOpaqueBlock, std::min(kOpaqueBlock, data.size - i * kOpaqueBlock)}, 4);
    });
    Writer out;
    out.varint(data.size);
    for (Bytes &block : blocks) {
        out.block(std::exchange(block, {}));
    }
    return std::move(out.bytes);
}

Buffer<uint8_t> decode_opaque(View coded, Pool &pool, const std::atomic<bool> *stop) {
    Reader in(coded);
    const size_t size = in.varint(state::kMostStateBytes);
    std::vector<View> blocks;
    while (blocks.size() < count_of(size, kOpaqueBlock)) {
        blocks.push_back(in.block());
    }
    Buffer<uint8_t> data(size);
    pool.each(blocks.size(), [&](size_t i) {
        check_stop(stop);
        decode_bytes(blocks[i], &data[i * kOpaqueBlock], std::min(kOpaqueBlock, size - i * kOpaqueBlock));
    });
    return data;
}

struct Rest {
    View opaque;                   // all of it, or what follows the window
    state::Layout layout;          // the window's
    std::vector<ChunkView> chunks; // none without a window; the first may start before it

    explicit Rest(View coded) {
        Reader in(coded);
        opaque = in.block();
        if (in.left() == 0) {
            return;
        }
        layout = state::Layout::read(in);
        layout.begin = in.varint(INT32_MAX);
        const uint32_t end = layout.begin + layout.n_tokens;
        for (uint32_t at = layout.begin - in.varint(std::min(layout.begin, kPieceTokens - 1)); at < end;) {
            const auto count = static_cast<uint32_t>(in.varint(std::min(kPieceTokens, end - at)));
            require_sound(count > 0, "an empty piece of a window");
            chunks.push_back({std::exchange(at, at + count), count, count, in.block()});
        }
    }
};

EncodeParams recipe_for(const state::Kv &window, const EncodeParams &whole) {
    if (!whole.window_geometry || (whole.profile && whole.step == 0)) {
        return {};
    }
    const Level level = whole.level == Level::kl ? Level::high : whole.level;
    return {level, whole.profile ? whole.profile->window : nullptr, whole.step, whole.window_geometry(window.shape)};
}

// Those that cover the window's start.
std::vector<ChunkView> reusable_pieces(View earlier, const state::Kv &window, const EncodeParams &encode_params) {
    if (earlier.size == 0 ||
        profile_of_checkpoint(earlier) != (encode_params.profile ? encode_params.profile->id : Digest())) {
        return {};
    }
    const Rest rest(earlier);
    std::vector<ChunkView> chunks;
    for (const ChunkView &chunk : rest.chunks) {
        if (chunk.begin + chunk.count > window.begin && chunk.begin + chunk.count <= window.end()) {
            chunks.push_back(chunk);
        }
    }
    const bool fits = rest.layout.shape == window.shape && !chunks.empty() && chunks[0].begin <= window.begin;
    return fits ? chunks : std::vector<ChunkView>();
}

ProfileSource window_maps(const ProfileSource &profiles) {
    return [&profiles](const Digest &id) {
        const std::shared_ptr<const Profile> profile = profiles(id);
        require_sound(profile->window != nullptr, "a profile has no maps for a window");
        return std::shared_ptr<const Profile>(profile, profile->window.get());
    };
}

} // namespace

Bytes encode_checkpoint(View bytes, const state::Parsed &window, const Tokens &tokens, const EncodeParams &whole,
                        View earlier, Pool &pool) {
    EncodeParams encode_params = window.kv ? recipe_for(*window.kv, whole) : EncodeParams();
    const bool is_lossy = window.kv && encode_params.is_lossy(*window.kv);
    Writer out;
    out.block(encode_opaque(is_lossy ? window.layout.trailer : bytes, pool));
    if (!is_lossy) {
        return std::move(out.bytes);
    }
    const state::Kv &kv = *window.kv;
    std::vector<ChunkView> chunks = reusable_pieces(earlier, kv, encode_params);
    const uint32_t first = chunks.empty() ? kv.begin : chunks.back().begin + chunks.back().count;
    encode_params.ends = {first, kv.end()};
    std::vector<EncodedChunk> fresh(first < kv.end() ? count_of(kv.end(), kPieceTokens) - first / kPieceTokens : 0);
    pool.each(fresh.size(), [&](size_t i) {
        const auto from = static_cast<uint32_t>((first / kPieceTokens + i) * kPieceTokens);
        Pool alone(1);
        fresh[i] = encode(kv, tokens, {}, std::max(from, first), std::min(from + kPieceTokens, kv.end()), encode_params,
                          alone)[0];
    });
    std::transform(fresh.begin(), fresh.end(), std::back_inserter(chunks), std::mem_fn(&EncodedChunk::view));

    window.layout.write(out);
    out.varint(kv.begin);
    out.varint(kv.begin - chunks[0].begin);
    for (const ChunkView &chunk : chunks) {
        out.varint(chunk.count);
        out.block(chunk.payload);
    }
    return std::move(out.bytes);
}

Buffer<uint8_t> decode_checkpoint(View coded, const Tokens &tokens, const ProfileSource &profiles,
                                  const state::Converter *converter, Pool &pool, const std::atomic<bool> *stop) {
    Rest rest(coded);
    Buffer<uint8_t> opaque = decode_opaque(rest.opaque, pool, stop);
    if (rest.chunks.empty()) {
        return opaque;
    }
    rest.layout.trailer = opaque.view().copy();
    state::Built window = state::build(rest.layout);
    rest.layout.extras = state::Extras::none;
    state::Built all = state::build(rest.layout.for_range(0, {}, rest.chunks[0].begin, window.kv.end()));
    all.kv.converter = converter;
    pool.each(rest.chunks.size(), [&](size_t i) {
        Pool alone(1);
        decode({rest.chunks[i]}, tokens, all.kv, window_maps(profiles), alone, nullptr, stop);
    });
    window.kv.copy_from(all.kv, window.kv.begin, window.kv.end());
    return std::move(window.bytes);
}

void verify_checkpoint(View coded, const ProfileSource &profiles) {
    const Rest rest(coded);
    Pool alone(1);
    decode_opaque(rest.opaque, alone, nullptr);
    for (const ChunkView &chunk : rest.chunks) {
        check(chunk, rest.layout.shape.token_bytes(), window_maps(profiles));
    }
}

Digest profile_of_checkpoint(View coded) {
    for (const ChunkView &chunk : Rest(coded).chunks) {
        if (const Digest id = profile_of(chunk.payload)) {
            return id;
        }
    }
    return {};
}

bool is_lossless_checkpoint(View coded) { return Rest(coded).chunks.empty(); }

} // namespace kvseq::codec
