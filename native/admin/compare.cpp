#include "admin/compare.h"

#include "admin/stored_text.h"

#include <set>

namespace kvseq {
namespace {

constexpr uint32_t kTokensBeforeMiss = 48;
constexpr uint32_t kTokensAfterMiss = 96;
constexpr size_t kMaxComparedPrompts = 16;

Digest digest_in(const Json &record, const char *key) {
    return Digest::parse(record.value(key, "")).value_or(Digest());
}

// The chunks that hang from `parent` at exactly that position, the most recently used first.
std::vector<store::Row> chunks_at(store::Index &index, const Digest &parent, uint32_t position) {
    std::vector<store::Row> chunks;
    for (const store::Row &child : index.children(parent, position)) {
        if (child.kind == store::Kind::chunk && child.begin == position) {
            chunks.push_back(child);
        }
    }
    std::sort(chunks.begin(), chunks.end(),
              [](const store::Row &a, const store::Row &b) { return a.last_used > b.last_used; });
    return chunks;
}

// A chunk and those that continue it, until they reach `end`.
std::vector<store::Link> follow_chunk(store::Index &index, store::Row chunk, uint32_t end) {
    std::vector<store::Link> path{store::Link::from(chunk, chunk.end)};
    while (chunk.begin < chunk.end && chunk.end < end) {
        const std::vector<store::Row> next = chunks_at(index, chunk.id, chunk.end);
        if (next.empty()) {
            break;
        }
        chunk = next.front();
        path.push_back(store::Link::from(chunk, chunk.end));
    }
    return path;
}

// The paths that meet where a request left the trie.
struct MissPaths {
    bool has_prefix = false;
    std::vector<store::Link> shared;
    std::vector<store::Link> own;
    std::vector<std::vector<store::Link>> earlier; // at most kMaxComparedPrompts
    size_t n_earlier = 0;
};

// `later_branches` are those of the requests that came after this one, and so cannot be what it differed from.
MissPaths find_miss_paths(store::Index &index, const Json &request, const std::set<Digest> &later_branches) {
    MissPaths paths;
    const uint32_t position = request.value("position", 0U);
    const std::optional<store::Row> parent = index.find(digest_in(request, "parent"));
    if (!parent || parent->end < position) {
        return paths;
    }
    paths.shared = store::path_to(index, parent->id, position).path;
    paths.has_prefix = position == 0 || !paths.shared.empty();

    std::set<Digest> not_earlier;
    for (const store::Row &row : index.on_edge(digest_in(request, "branch"))) {
        not_earlier.insert(row.id);
        if (row.kind == store::Kind::chunk) {
            paths.own = follow_chunk(index, row, position + kTokensAfterMiss);
        }
    }
    for (const Digest &branch : later_branches) {
        for (const store::Row &row : index.on_edge(branch)) {
            not_earlier.insert(row.id);
        }
    }

    std::vector<store::Row> ways_on = chunks_at(index, parent->id, position);
    if (position < parent->end) {
        ways_on.push_back(*parent);
    }
    for (const store::Row &chunk : ways_on) {
        if (not_earlier.count(chunk.id) > 0) {
            continue;
        }
        ++paths.n_earlier;
        if (paths.earlier.size() < kMaxComparedPrompts) {
            paths.earlier.push_back(follow_chunk(index, chunk, position + kTokensAfterMiss));
        }
    }
    return paths;
}

// How many pairs of neighbouring tokens in `a` are also neighbours in `b`.
size_t count_common_pairs(const Tokens &a, const Tokens &b) {
    size_t count = 0;
    for (size_t i = 0; i + 2 <= a.size(); ++i) {
        const int32_t *pair = a.data() + i;
        count += std::search(b.begin(), b.end(), pair, pair + 2) != b.end() ? 1 : 0;
    }
    return count;
}

} // namespace

Json compare_with_stored(const store::Store &store, const Path &model_file, const std::vector<Json> &requests,
                         const std::string &branch) {
    const auto found = std::find_if(requests.rbegin(), requests.rend(), [&](const Json &record) {
        return record.contains("branch") && record.at("branch") == branch;
    });
    if (found == requests.rend()) {
        fail(KVSEQ_ERR_ARGUMENT, "no request in the log has the branch '", branch, "'");
    }
    const Json &request = *found;
    std::set<Digest> later_branches;
    for (auto later = requests.rbegin(); later != found; ++later) {
        if (digest_in(*later, "parent") == digest_in(request, "parent")) {
            later_branches.insert(digest_in(*later, "branch"));
        }
    }

    MissPaths paths;
    store.query([&](store::Index &index) { paths = find_miss_paths(index, request, later_branches); });
    if (!paths.has_prefix) {
        return {{"missing", "prefix"}};
    }
    const std::shared_ptr<const Detokenizer> detokenizer =
        RootModels(store, model_file).of(digest_in(request, "root")).detokenizer;
    if (!detokenizer) {
        return {{"missing", "model"}};
    }

    const uint32_t position = request.value("position", 0U);
    const uint32_t end = position + kTokensAfterMiss;
    StoredTokens tokens(store);
    // What is stored past the prompt's end is the answer.
    const Tokens own = tokens.along(paths.own, position, std::min(end, request.value("prompt_tokens", 0U)));
    Tokens closest;
    for (const std::vector<store::Link> &path : paths.earlier) {
        Tokens other = tokens.along(path, position, end);
        if (closest.empty() || count_common_pairs(own, other) > count_common_pairs(own, closest)) {
            closest = std::move(other);
        }
    }

    // The two may part within a character. Its first bytes then go to each side.
    const std::string shared =
        detokenizer->text(tokens.along(paths.shared, position - std::min(position, kTokensBeforeMiss), position));
    const std::string before = whole_characters(shared);
    const auto text_after = [&](const Tokens &continuation) {
        const std::string all = whole_characters(shared + detokenizer->text(continuation));
        return continuation.empty() ? Json() : Json(all.substr(std::min(before.size(), all.size())));
    };
    return {{"before", before},
            {"prompt", text_after(own)},
            {"stored", text_after(closest)},
            {"alternatives", paths.n_earlier}};
}

} // namespace kvseq
