#include "codec/checkpoint.h"

#include "codec/lossless/lossless.h"

namespace kvseq::codec {
namespace {

constexpr size_t kOpaqueBlock = size_t{1} << 20;
// A window's pieces end at multiples of this. Each stands alone, so that it can go when the window has passed it.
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
    View opaque;               // all of it, or what follows the window
    state::Layout layout;      // the window's
    std::vector<Piece> pieces; // none without a window; the first may start before it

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
            pieces.push_back({std::exchange(at, at + count), count, count, in.block()});
        }
    }
};

Recipe recipe_for(const state::Kv &window, const Recipe &whole) {
    if (!whole.window_geometry || (whole.profile && whole.step == 0)) {
        return {};
    }
    const Level level = whole.level == Level::kl ? Level::high : whole.level;
    return {level, whole.profile ? whole.profile->window : nullptr, whole.step, whole.window_geometry(window.shape)};
}

// Those that cover the window's start.
std::vector<Piece> reusable_pieces(View earlier, const state::Kv &window, const Recipe &recipe) {
    if (earlier.size == 0 || profile_of_rest(earlier) != (recipe.profile ? recipe.profile->id : Digest())) {
        return {};
    }
    const Rest rest(earlier);
    std::vector<Piece> pieces;
    for (const Piece &piece : rest.pieces) {
        if (piece.begin + piece.count > window.begin && piece.begin + piece.count <= window.end()) {
            pieces.push_back(piece);
        }
    }
    const bool fits = rest.layout.shape == window.shape && !pieces.empty() && pieces[0].begin <= window.begin;
    return fits ? pieces : std::vector<Piece>();
}

ProfileSource window_maps(const ProfileSource &profiles) {
    return [&profiles](const Digest &id) {
        const std::shared_ptr<const Profile> profile = profiles(id);
        require_sound(profile->window != nullptr, "a profile has no maps for a window");
        return std::shared_ptr<const Profile>(profile, profile->window.get());
    };
}

} // namespace

Bytes encode_rest(View bytes, const state::Parsed &window, const Tokens &tokens, const Recipe &whole, View earlier,
                  Pool &pool) {
    Recipe recipe = window.kv ? recipe_for(*window.kv, whole) : Recipe();
    const bool is_lossy = window.kv && recipe.is_lossy(*window.kv);
    Writer out;
    out.block(encode_opaque(is_lossy ? window.layout.trailer : bytes, pool));
    if (!is_lossy) {
        return std::move(out.bytes);
    }
    const state::Kv &kv = *window.kv;
    std::vector<Piece> pieces = reusable_pieces(earlier, kv, recipe);
    const uint32_t first = pieces.empty() ? kv.begin : pieces.back().begin + pieces.back().count;
    recipe.ends = {first, kv.end()};
    std::vector<Coded> fresh(first < kv.end() ? count_of(kv.end(), kPieceTokens) - first / kPieceTokens : 0);
    pool.each(fresh.size(), [&](size_t i) {
        const auto from = static_cast<uint32_t>((first / kPieceTokens + i) * kPieceTokens);
        Pool alone(1);
        fresh[i] =
            encode(kv, tokens, {}, std::max(from, first), std::min(from + kPieceTokens, kv.end()), recipe, alone)[0];
    });
    std::transform(fresh.begin(), fresh.end(), std::back_inserter(pieces), std::mem_fn(&Coded::piece));

    window.layout.write(out);
    out.varint(kv.begin);
    out.varint(kv.begin - pieces[0].begin);
    for (const Piece &piece : pieces) {
        out.varint(piece.count);
        out.block(piece.payload);
    }
    return std::move(out.bytes);
}

Buffer<uint8_t> decode_rest(View coded, const Tokens &tokens, const ProfileSource &profiles,
                            const state::Converter *converter, Pool &pool, const std::atomic<bool> *stop) {
    Rest rest(coded);
    Buffer<uint8_t> opaque = decode_opaque(rest.opaque, pool, stop);
    if (rest.pieces.empty()) {
        return opaque;
    }
    rest.layout.trailer = opaque.view().copy();
    state::Built window = state::build(rest.layout);
    rest.layout.extras = state::Extras::none;
    state::Built all = state::build(rest.layout.for_range(0, {}, rest.pieces[0].begin, window.kv.end()));
    all.kv.converter = converter;
    pool.each(rest.pieces.size(), [&](size_t i) {
        Pool alone(1);
        decode({rest.pieces[i]}, tokens, all.kv, window_maps(profiles), alone, nullptr, stop);
    });
    window.kv.copy_from(all.kv, window.kv.begin, window.kv.end());
    return std::move(window.bytes);
}

void check_rest(View coded, const ProfileSource &profiles) {
    const Rest rest(coded);
    Pool alone(1);
    decode_opaque(rest.opaque, alone, nullptr);
    for (const Piece &piece : rest.pieces) {
        check(piece, rest.layout.shape.token_bytes(), window_maps(profiles));
    }
}

Digest profile_of_rest(View coded) {
    for (const Piece &piece : Rest(coded).pieces) {
        if (const Digest id = profile_of(piece.payload)) {
            return id;
        }
    }
    return {};
}

bool is_lossless_rest(View coded) { return Rest(coded).pieces.empty(); }

} // namespace kvseq::codec
