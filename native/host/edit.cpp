#include "host/edit.h"

#include "codec/distance.h"
#include "host/values.h"
#include "store/branches.h"
#include "store/inventory.h"

namespace kvseq::host {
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

} // namespace

std::optional<Edit> Edit::find(const Shelf &shelf, const Tokens &prompt, size_t n_held) {
    const store::Store &store = shelf.library.store;
    const auto root = shelf.root.find(store);
    if (!root || prompt.size() < n_held + kLeastReused + kTail) {
        return std::nullopt;
    }
    std::optional<Edit> best;
    const store::Match match = shelf.match(*root, prompt, shelf.level());
    for (const store::Match &other :
         store::neighbours(store, *root, match, shelf.level(), prompt.size() + kLongestEdit)) {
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

size_t Edit::splice(const Shelf &shelf, Memory &memory, int32_t sequence, const Tokens &prompt) const {
    Pool pool(shelf.library.settings.n_threads);
    const Excerpt excerpt = shelf.read(base, margin + shift, end + shift);
    const Buffer<uint8_t> held = memory.copy(sequence, margin, stop);
    std::optional<state::Kv> fresh = state::parse(held.view(), memory.probe.layout->shape.has_values()).kv;
    codec::Recipe recipe = shelf.recipe();
    if (fresh) {
        add_converter(*fresh);
    }
    if (excerpt.end() != end + shift || !fresh || fresh->end() != stop || !recipe.is_lossy(*fresh)) {
        return stop;
    }

    const state::Built stored = shelf.decode(excerpt, base_tokens, margin + shift, sequence, {}, pool);
    codec::Geometry geometry = recipe.profile ? recipe.profile->geometry : recipe.geometry;
    if (!recipe.profile) {
        codec::detect_pairing(geometry, stored.kv, stored.kv.begin, stored.kv.end(), pool);
    }
    state::Built whole = state::build(memory.probe.layout->for_range(sequence, prompt, fresh->begin, end));
    add_converter(whole.kv);
    codec::move_positions(geometry, stored.kv, margin + shift, whole.kv, margin, end - margin, pool);

    // The tokens right after any edit change; it matters if the margin's second half still does.
    const double change = codec::relative_error(*fresh, whole.kv, margin + kMargin / 2, margin + kMargin, recipe, pool);
    if (!(change <= kMostChange)) {
        return stop;
    }
    whole.kv.copy_from(*fresh, fresh->begin, stop);
    if (memory.probe.is_ranged) {
        return memory.append(sequence, prompt, whole.kv, stop, end) ? end : memory.keep(sequence, stop);
    }
    return memory.replace(sequence, whole.bytes.view()) ? end : 0;
}

} // namespace kvseq::host
