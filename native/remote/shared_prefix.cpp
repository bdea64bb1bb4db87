#include "remote/shared_prefix.h"

#include "engine/state_format.h"

namespace kvseq {
namespace {

using ManifestItem = store::Manifest::Item;

bool is_checkpoint(const ManifestItem &item) { return item.kind == store::Kind::checkpoint; }

// Null if there is none.
const ManifestItem *last_checkpoint_up_to(const store::Manifest &manifest, size_t position) {
    const ManifestItem *last = nullptr;
    for (const ManifestItem &item : manifest.items) {
        if (is_checkpoint(item) && item.end <= position && (!last || item.end > last->end)) {
            last = &item;
        }
    }
    return last;
}

// `manifest` is the one for the prompt's first `mark` tokens.
SharedPrefix prefix_in(const store::Manifest &manifest, uint32_t mark, const SharedPrefixQuery &query) {
    SharedPrefix prefix;
    prefix.fingerprint = Json::parse(manifest.probe, /*cb=*/nullptr, /*allow_exceptions=*/false);
    require_valid(prefix.fingerprint.is_object(), "a manifest has no probe");
    const Tokens after_mark(query.prompt.begin() + mark, query.prompt.end());
    prefix.length = mark + common_prefix(manifest.tail, after_mark);

    const ManifestItem *checkpoint = nullptr;
    if (query.needs_checkpoint || std::any_of(manifest.items.begin(), manifest.items.end(), is_checkpoint)) {
        const size_t n_restorable = query.prompt.size() - 1; // the last token is always evaluated
        checkpoint = last_checkpoint_up_to(manifest, std::min<size_t>(prefix.length, n_restorable));
        prefix.has_checkpoint = checkpoint != nullptr;
        prefix.length = checkpoint ? checkpoint->end : 0;
    }
    for (const ManifestItem &item : manifest.items) {
        const bool is_needed_chunk = item.kind == store::Kind::chunk && item.begin < prefix.length;
        if (is_needed_chunk || &item == checkpoint) {
            prefix.items.push_back(item);
        }
    }
    return prefix;
}

// A binary search for the last mark that has a manifest. Its first question is at the last mark within the `n_known`
// tokens, so that a miss takes one round trip.
SharedPrefix search_marks(Transfer &transfer, const SharedPrefixQuery &query, const Digest &identity_name, Level level,
                          size_t n_known) {
    const std::vector<uint32_t> marks = store::marks_of(query.prompt.size());
    const size_t n_known_marks = std::upper_bound(marks.begin(), marks.end(), n_known) - marks.begin();
    size_t low = n_known_marks == 0 ? 0 : n_known_marks - 1;
    size_t high = marks.size();
    size_t asked = low;
    SharedPrefix found;
    while (low < high) {
        const std::string name = store::manifest_name(identity_name, level, query.prompt, marks[asked]);
        if (const std::optional<Bytes> manifest = transfer.get(name)) {
            found = prefix_in(store::Manifest::read(*manifest), marks[asked], query);
            low = asked + 1;
        } else {
            high = asked;
        }
        asked = (low + high) / 2;
    }
    return found;
}

} // namespace

SharedPrefix find_shared_prefix(Transfer &transfer, const SharedPrefixQuery &query) {
    SharedPrefix best;
    for (const Json &spelling : query.identity.spellings()) {
        for (const Level level : {Level::compact, Level::high, Level::lossless}) { // the smallest first
            const bool has_whole_prompt = best.length + 1 >= query.prompt.size();
            if (level > query.worst || has_whole_prompt) {
                continue;
            }
            const size_t n_known = std::max<size_t>(query.n_known, best.length);
            SharedPrefix found = search_marks(transfer, query, Identity::name_of(spelling), level, n_known);
            if (found.length <= best.length) {
                continue;
            }
            if (!query.fingerprint || fingerprints_match(*query.fingerprint, found.fingerprint)) {
                best = std::move(found);
            }
        }
    }
    return best;
}

} // namespace kvseq
