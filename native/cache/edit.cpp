#include "cache/edit.h"

#include "cache/decode.h"
#include "codec/common/rope.h"
#include "codec/distance.h"
#include "model/ggml_types.h"
#include "store/branches.h"
#include "store/inventory.h"

namespace kvseq {
namespace {

constexpr size_t kMaxEditTokens = 32; // removed, and put in
constexpr size_t kMarginTokens = 32;
constexpr size_t kTailTokens = 16; // the prompt's last tokens are always evaluated, so that they read the edit
constexpr size_t kMinReusedTokens = 128;
// The margin's squared distance from the original's KV may be this many times the error that coding it would add.
constexpr double kMaxMarginChange = 8;

// How many tokens are equal, from a[a_first] and b[b_first] on.
size_t count_equal(const Tokens &a, size_t a_first, const Tokens &b, size_t b_first) {
    size_t count = 0;
    while (a_first + count < a.size() && b_first + count < b.size() && a[a_first + count] == b[b_first + count]) {
        ++count;
    }
    return count;
}

// Tries each pair of positions, soon after the fork, at which the prompt and the original might agree again.
std::optional<Edit> best_alignment(const Tokens &prompt, const Tokens &original, size_t n_held) {
    std::optional<Edit> best;
    const size_t fork = common_prefix(prompt, original);
    for (size_t in_prompt = fork; in_prompt <= std::min(fork + kMaxEditTokens, prompt.size()); ++in_prompt) {
        for (size_t in_original = fork; in_original <= std::min(fork + kMaxEditTokens, original.size());
             ++in_original) {
            const size_t n_equal = count_equal(prompt, in_prompt, original, in_original);
            Edit edit;
            edit.shift = static_cast<int64_t>(in_original) - static_cast<int64_t>(in_prompt);
            edit.margin_begin = in_prompt;
            edit.reused.first = std::max(in_prompt + kMarginTokens, n_held);
            edit.reused.last = std::min(in_prompt + n_equal, prompt.size() - kTailTokens);
            const bool reuses_enough = edit.reused.last >= edit.reused.first + kMinReusedTokens;
            if (reuses_enough && (!best || edit.reused.size() > best->reused.size())) {
                best = edit;
            }
        }
    }
    return best;
}

// Runs on the decoding thread. It sends one state: what the host has evaluated, and then the original's KV, turned to
// its new positions.
struct EditDecoder {
    std::shared_ptr<const PrefixCache> cache;
    Edit edit;
    Tokens prompt;
    SeqId sequence;
    std::shared_ptr<const Buffer<uint8_t>> evaluated_state; // holds at least the margin

    void operator()(PartChannel &channel) const {
        const state::Layout &layout = *cache->format().attention;
        const Range in_original{edit.margin_begin + edit.shift, edit.reused.last + edit.shift};
        Pool pool(cache->resources().n_threads);
        const codec::EncodeParams params = cache->encode_params();
        std::optional<state::Kv> evaluated = state::parse(evaluated_state->view(), layout.shape.has_values()).kv;
        if (!evaluated || evaluated->end() != edit.reused.first) {
            return;
        }
        add_converter(*evaluated);
        if (!params.is_lossy(*evaluated)) {
            return;
        }

        const ChunkDecoder decoder(cache->resources(), edit.original_tokens, pool, channel.cancelled());
        state::Built original = decoder.read(edit.original, in_original, layout, sequence);
        if (original.kv.end() != in_original.last) {
            return;
        }
        StatePart part;
        part.attention = state::build(layout.for_range(sequence, prompt, evaluated->begin, edit.reused.last));
        state::Kv &spliced = part.attention.kv;
        add_converter(spliced);
        move_to_new_positions(original.kv, in_original, spliced, params, pool);
        original = {};
        if (edit_matters(*evaluated, spliced, params, pool)) {
            return;
        }
        spliced.copy_from(*evaluated, evaluated->begin, edit.reused.first);
        channel.send(std::move(part));
    }

    void move_to_new_positions(const state::Kv &original, Range in_original, const state::Kv &spliced,
                               const codec::EncodeParams &params, Pool &pool) const {
        codec::Geometry geometry = params.profile ? params.profile->geometry : params.geometry;
        if (!params.profile) {
            codec::detect_pairing(geometry, original, original.begin, original.end(), pool);
        }
        codec::move_positions(geometry, original, in_original.first, spliced, edit.margin_begin, in_original.size(),
                              pool);
    }

    // The KV right after any edit changes. The edit matters if that of the margin's second half still does.
    bool edit_matters(const state::Kv &evaluated, const state::Kv &spliced, const codec::EncodeParams &params,
                      Pool &pool) const {
        const size_t first = edit.margin_begin + kMarginTokens / 2;
        const size_t last = edit.margin_begin + kMarginTokens;
        const double change = codec::relative_error(evaluated, spliced, first, last, params, pool);
        return std::isnan(change) || change > kMaxMarginChange;
    }
};

} // namespace

std::optional<Edit> find_edit(const PrefixCache &cache, const Prompt &prompt, size_t n_held) {
    const store::Store &store = cache.store();
    const std::optional<Digest> root = cache.root().find(store);
    if (!root || prompt.size() < n_held + kMinReusedTokens + kTailTokens) {
        return std::nullopt;
    }
    const Level level = cache.chunk_level();
    const store::Match match = cache.match(*root, prompt.tokens, level);
    std::optional<Edit> best;
    for (const store::Match &neighbour :
         store::neighbours(store, *root, match, level, prompt.size() + kMaxEditTokens)) {
        Tokens tokens = store::tokens_of(store, neighbour.path);
        std::optional<Edit> edit = best_alignment(prompt.tokens, tokens, n_held);
        if (edit && (!best || edit->reused.size() > best->reused.size())) {
            edit->original = neighbour;
            edit->original_tokens = std::move(tokens);
            best = std::move(edit);
        }
    }
    return best;
}

RestoreSource reused_after_edit(std::shared_ptr<const PrefixCache> cache, const Edit &edit, const Prompt &prompt,
                                const Engine &engine, SeqId sequence) {
    const Range margin{edit.margin_begin, edit.reused.first};
    const auto evaluated_state = std::make_shared<const Buffer<uint8_t>>(engine.read(sequence, margin));
    RestoreSource source;
    source.tokens = prompt.prefix(edit.reused.last);
    source.n_held = edit.reused.first;
    source.decode = EditDecoder{std::move(cache), edit, prompt.tokens, sequence, evaluated_state};
    return source;
}

} // namespace kvseq
