#include "admin/trie.h"

#include "admin/list.h"

#include <set>

namespace kvseq {
namespace {

constexpr uint32_t kBranchTextTokens = 32;

// The place just before a position of a chunk.
using ChunkPlace = std::pair<Digest, uint32_t>;

// The places at which a branch ends: where an entry ends, or entries part.
std::set<ChunkPlace> find_branch_ends(const std::vector<store::Entry> &entries) {
    std::set<ChunkPlace> ends;
    std::map<ChunkPlace, Digest> next_chunks;
    std::map<Digest, uint32_t> furthest;
    for (const store::Entry &entry : entries) {
        for (size_t i = 0; i < entry.path.size(); ++i) {
            const store::Link &link = entry.path[i];
            const ChunkPlace place{link.id, link.end};
            furthest[link.id] = std::max(furthest[link.id], link.end);
            const Digest next = link.end == entry.last.end ? Digest() : entry.path.at(i + 1).id;
            const Digest &first_seen = next_chunks.try_emplace(place, next).first->second;
            if (!next || next != first_seen) {
                ends.insert(place);
            }
        }
    }
    for (const auto &[place, next] : next_chunks) {
        if (place.second < furthest[place.first]) { // Another entry stays in the chunk.
            ends.insert(place);
        }
    }
    return ends;
}

uint32_t count_raw_tokens(const std::vector<store::Link> &path, uint32_t begin, uint32_t end) {
    uint32_t count = 0;
    for (const store::Link &link : path) {
        if (link.is_raw && link.begin < end && begin < link.end) {
            count += std::min(end, link.end) - std::max(begin, link.begin);
        }
    }
    return count;
}

class TrieReport {
  public:
    TrieReport(const store::Store &store, const Path &model_file, const std::vector<store::Entry> &entries)
        : describer_(store, model_file), branch_ends_(find_branch_ends(entries)) {
        for (const store::Entry &entry : entries) {
            Json described = describer_.describe(entry);
            described["root"] = add_root(entry.root);
            described["branch"] = add_branches(entry);
            entries_.push_back(std::move(described));
        }
    }

    Json take() {
        return {{"roots", std::move(roots_)}, {"branches", std::move(branches_)}, {"entries", std::move(entries_)}};
    }

  private:
    size_t add_root(const Digest &root) {
        const auto [known, is_new] = root_indices_.try_emplace(root, roots_.size());
        if (is_new) {
            const RootModels::Model &model = describer_.models.of(root);
            roots_.push_back({{"model", model.name},
                              {"approximate", model.is_approximate()},
                              {"namespace", model.identity.value("namespace", Json())}});
        }
        return known->second;
    }

    // Adds those of an entry's branches that no earlier entry has, and returns the index of its last.
    Json add_branches(const store::Entry &entry) {
        Json parent;
        uint32_t begin = 0;
        for (const store::Link &link : entry.path) {
            const auto past_link = branch_ends_.upper_bound({link.id, link.end});
            for (auto end = branch_ends_.upper_bound({link.id, link.begin}); end != past_link; ++end) {
                const auto [known, is_new] = branch_indices_.try_emplace(*end, branches_.size());
                if (is_new) {
                    branches_.push_back(describe_branch(entry, parent, begin, end->second));
                }
                parent = known->second;
                begin = end->second;
            }
        }
        return parent;
    }

    Json describe_branch(const store::Entry &entry, const Json &parent, uint32_t begin, uint32_t end) {
        Json text;
        if (const std::shared_ptr<const Detokenizer> &detokenizer = describer_.models.of(entry.root).detokenizer) {
            const Tokens tokens = describer_.tokens.along(entry.path, begin, std::min(end, begin + kBranchTextTokens));
            text = whole_characters(detokenizer->text(tokens)) + (tokens.size() < end - begin ? " ... " : "");
        }
        return {{"parent", parent},
                {"begin", begin},
                {"end", end},
                {"hot_tokens", count_raw_tokens(entry.path, begin, end)},
                {"text", std::move(text)}};
    }

    EntryDescriber describer_;
    const std::set<ChunkPlace> branch_ends_;
    std::map<Digest, size_t> root_indices_;
    std::map<ChunkPlace, size_t> branch_indices_;
    Json roots_ = Json::array();
    Json branches_ = Json::array();
    Json entries_ = Json::array();
};

} // namespace

Json report_trie(const store::Store &store, const Path &model_file) {
    return TrieReport(store, model_file, store::take_inventory(store).entries).take();
}

} // namespace kvseq
