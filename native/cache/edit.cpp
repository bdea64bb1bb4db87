#include "cache/edit.h"

#include "codec/distance.h"
#include "model/geometry.h"
#include "store/branches.h"
#include "store/inventory.h"

namespace kvseq {
namespace {

constexpr size_t kLongestEdit = 32; // tokens removed, and tokens put in
constexpr size_t kMargin = 32;
constexpr size_t kTail = 16; // the prompt's last tokens are always evaluated, so that they read the edit
constexpr size_t kLeastReused = 128;
// The margin's KV may be this many times as far from the base's as coding it would move it.
constexpr double kMostChange = 8;

size_t equal_run(const Tokens &a, size_t i, const Tokens &b, size_t j) {
    return std::mismatch(a.data() + i, a.data() + a.size(), b.data() + j, b.data() + b.size()).first - a.data() - i;
}

// What is `held`, and after it the base's KV at its new positions. Nothing if the edit matters.
std::optional<state::Built> move_base(const Edit &edit, const PrefixCache &cache, View held, int32_t sequence,
                                      const Tokens &prompt, const std::atomic<bool> &stop) {
    const size_t first = edit.margin + edit.shift, last = edit.end + edit.shift; // in the base
    const state::Layout &layout = *cache.probe().layout;
    Pool pool(cache.resources.settings.n_threads);
    const LoadedChunks loaded = cache.read(edit.base, first, last);
    std::optional<state::Kv> fresh = state::parse(held, layout.shape.has_values()).kv;
    const codec::EncodeParams encode_params = cache.encode_params();
    if (fresh) {
        add_converter(*fresh);
    }
    if (loaded.end() != last || !fresh || fresh->end() != edit.stop || !encode_params.is_lossy(*fresh)) {
        return std::nullopt;
    }

    const state::Built stored = cache.decode(loaded, edit.base_tokens, first, sequence, {}, pool, stop);
    codec::Geometry geometry = encode_params.profile ? encode_params.profile->geometry : encode_params.geometry;
    if (!encode_params.profile) {
        codec::detect_pairing(geometry, stored.kv, stored.kv.begin, stored.kv.end(), pool);
    }
    state::Built whole = state::build(layout.for_range(sequence, prompt, fresh->begin, edit.end));
    add_converter(whole.kv);
    codec::move_positions(geometry, stored.kv, first, whole.kv, edit.margin, edit.end - edit.margin, pool);

    // The tokens right after any edit change; it matters if the margin's second half still does.
    const double change =
        codec::relative_error(*fresh, whole.kv, edit.margin + kMargin / 2, edit.margin + kMargin, encode_params, pool);
    if (!(change <= kMostChange)) {
        return std::nullopt;
    }
    whole.kv.copy_from(*fresh, fresh->begin, edit.stop);
    return whole;
}

} // namespace

std::optional<Edit> Edit::find(const PrefixCache &cache, const Tokens &prompt, size_t n_held) {
    const store::Store &store = cache.resources.store;
    const auto root = cache.root.find(store);
    if (!root || prompt.size() < n_held + kLeastReused + kTail) {
        return std::nullopt;
    }
    std::optional<Edit> best;
    const store::Match match = cache.match(*root, prompt, cache.level());
    for (const store::Match &other :
         store::neighbours(store, *root, match, cache.level(), prompt.size() + kLongestEdit)) {
        const Tokens base = store::tokens_of(store, other.path);
        const size_t fork = common_prefix(prompt, base);
        for (size_t at = fork; at <= std::min(fork + kLongestEdit, prompt.size()); ++at) {
            for (size_t twin = fork; twin <= std::min(fork + kLongestEdit, base.size()); ++twin) {
                const size_t stop = std::max(at + kMargin, n_held);
                const size_t end = std::min(at + equal_run(prompt, at, base, twin), prompt.size() - kTail);
                if (end >= stop + kLeastReused && (!best || end - stop > best->end - best->stop)) {
                    best = Edit{other, base, static_cast<int64_t>(twin - at), at, stop, end};
                }
            }
        }
    }
    return best;
}

Source Edit::splice(std::shared_ptr<const PrefixCache> cache, const Memory &memory, int32_t sequence,
                    const Tokens &prompt) const {
    const auto held = std::make_shared<const Buffer<uint8_t>>(memory.copy(sequence, margin, stop));
    const auto decode = [edit = *this, cache = std::move(cache), held, sequence, prompt](Handover &host) {
        if (auto whole = move_base(edit, *cache, held->view(), sequence, prompt, host.stop)) {
            host.give({std::move(*whole), {}});
        }
    };
    return {first_of(prompt, end), stop, false, decode};
}

} // namespace kvseq
