#include "admin/stored_text.h"

#include "base/utf8.h"
#include "cache/root.h"

namespace kvseq {

const RootModels::Model &RootModels::of(const Digest &root) {
    if (by_root_.count(root) == 0) {
        const Json description = describe_root(store_, root);
        const Json identity = description.value("identity", Json::object());
        const std::string weights = identity.value("weights", "");
        std::shared_ptr<const Detokenizer> &detokenizer = by_weights_[weights];
        for (const Path &path : {other_file_, Path(description.value("path", ""))}) {
            if (!detokenizer) {
                detokenizer = try_to_load(path, weights);
            }
        }
        by_root_[root] = {description.value("name", ""), identity, detokenizer};
    }
    return by_root_[root];
}

std::shared_ptr<const Detokenizer> RootModels::try_to_load(const Path &path, const std::string &weights) {
    try {
        if (!is_present(path) || files_.of(path).hex() != weights) {
            return nullptr;
        }
        return std::make_shared<const Detokenizer>(path);
    } catch (const Error &) {
        return nullptr;
    }
}

Tokens StoredTokens::along(const std::vector<store::Link> &path, uint32_t begin, uint32_t end) {
    Tokens tokens;
    for (const store::Link &link : path) {
        const uint32_t first = std::max(begin, link.begin);
        const uint32_t last = std::min(end, link.end);
        if (first >= last) {
            continue;
        }
        const Tokens &chunk = of_chunk(link.id);
        if (chunk.size() < last - link.begin) { // It has gone, or was shortened since the path was found.
            break;
        }
        tokens.insert(tokens.end(), chunk.begin() + (first - link.begin), chunk.begin() + (last - link.begin));
    }
    return tokens;
}

const Tokens &StoredTokens::of_chunk(const Digest &id) {
    const auto [place, is_new] = by_chunk_.try_emplace(id);
    if (is_new) {
        try {
            place->second = store::read_header(store_.config().record(id)).tokens;
        } catch (const Error &) { // NOLINT(bugprone-empty-catch): the chunk then has no tokens
        }
    }
    return place->second;
}

std::string whole_characters(const std::string &text) {
    constexpr size_t kMaxPartBytes = 3;
    const auto is_continuation = [&](size_t at) { return (text[at] & 0xc0) == 0x80; };
    size_t begin = 0;
    while (begin < std::min(kMaxPartBytes, text.size()) && is_continuation(begin)) {
        ++begin;
    }
    // Find where the last character starts, and keep that character only if it is whole.
    size_t last = text.size();
    while (last > begin && text.size() - last <= kMaxPartBytes) {
        --last;
        if (!is_continuation(last)) {
            break;
        }
    }
    return text.substr(begin, last - begin + valid_utf8_prefix(text.substr(last)));
}

} // namespace kvseq
