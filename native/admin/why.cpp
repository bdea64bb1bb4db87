#include "admin/why.h"

#include "admin/change.h"
#include "admin/list.h"
#include "admin/nearby_prompts.h"
#include "cache/request_log.h"
#include "cache/retokenize.h"
#include "store/branches.h"

namespace kvseq {
namespace {

constexpr size_t kShownTokens = 16; // on each side of a fork

// What one root has of the prompt.
struct RootMatch {
    StoredRoot root;
    store::Match at_any_level;
    size_t n_restorable = 0; // at the level that was asked for

    size_t n_stored() const { return at_any_level.length(); }
    bool is_closer_than(const RootMatch &other) const {
        if (n_stored() != other.n_stored()) {
            return n_stored() > other.n_stored();
        }
        return root.differences.size() < other.root.differences.size();
    }
};

RootMatch match_under(const store::Store &store, const StoredRoot &root, const Tokens &tokens, Level level) {
    RootMatch match{root, store.match(root.id, tokens, {Level::replay})};
    if (!root.needs_checkpoints) {
        match.n_restorable = store.match(root.id, tokens, {level}).length();
    } else if (const std::optional<store::Row> checkpoint = store.last_checkpoint(match.at_any_level, {level})) {
        match.n_restorable = checkpoint->begin;
    }
    return match;
}

// The roots that have the most of the prompt.
struct ClosestRoots {
    std::optional<RootMatch> own;   // under the prompt's identity
    std::optional<RootMatch> other; // under any other
};

ClosestRoots find_closest_roots(const store::Store &store, const IdentifiedPrompt &named, Level level) {
    ClosestRoots closest;
    for (const StoredRoot &root : stored_roots(store, named.identity)) {
        RootMatch match = match_under(store, root, named.prompt.tokens, level);
        std::optional<RootMatch> &best = root.differences.empty() ? closest.own : closest.other;
        if (!best || match.is_closer_than(*best)) {
            best = std::move(match);
        }
    }
    return closest;
}

// The start of what the first of the stored prompts that fork at `position` has from there on. Empty if there is none.
Tokens continuation_at(const std::vector<NearbyPrompt> &stored, size_t position) {
    for (const NearbyPrompt &prompt : stored) {
        if (prompt.fork == position) {
            return prefix_of(prompt.rest, kShownTokens);
        }
    }
    return {};
}

// The report's "reason", with the fields that go with it.
Json find_reason(const ClosestRoots &closest, size_t n_prompt, Level level, bool has_continuation) {
    const std::optional<RootMatch> &own = closest.own;
    const size_t n_stored = own ? own->n_stored() : 0;
    const size_t n_restorable = own ? own->n_restorable : 0;
    const bool needs_checkpoints = own && own->root.needs_checkpoints;

    // A hit's checkpoint lies before the last token, which is always evaluated.
    const size_t n_for_hit = needs_checkpoints ? n_prompt - 1 : n_prompt;
    if (n_restorable >= n_for_hit) {
        return {{"reason", "hit"}};
    }
    if (closest.other && closest.other->n_stored() > n_stored) {
        return {{"reason", "identity"},
                {"other_tokens", closest.other->n_stored()},
                {"differences", closest.other->root.differences}};
    }
    if (n_stored > n_restorable) {
        const Level stored_level = own->at_any_level.path.back().level;
        // A recurrent model's chunks are always at `replay`.
        const bool lacks_checkpoint = needs_checkpoints && (stored_level <= level || stored_level == Level::replay);
        return {{"reason", lacks_checkpoint ? "no_rewind" : "level"},
                {"other_tokens", n_stored},
                {"stored_level", name_of(stored_level)}};
    }
    if (has_continuation) {
        return {{"reason", "diverges"}};
    }
    return {{"reason", n_stored > 0 ? "continues" : "empty"}};
}

Json describe_fork(const IdentifiedPrompt &named, size_t position, const Tokens &continuation) {
    const Tokenizer &tokenizer = *named.tokenizer;
    const Tokens &tokens = named.prompt.tokens;
    const std::string shared = tokenizer.text(tokens, 0, position);
    return {{"token", position},
            {"line", 1 + std::count(shared.begin(), shared.end(), '\n')},
            {"before", tokenizer.text(tokens, position - std::min(position, kShownTokens), position)},
            {"stored", tokenizer.text(continuation, 0, kShownTokens)},
            {"prompt", tokenizer.text(tokens, position, position + kShownTokens)}};
}

// Returns nothing unless the first difference between the two texts is how a line ends.
std::optional<std::string> line_end_cause(const std::string &stored, const std::string &prompt) {
    const size_t at = std::mismatch(stored.begin(), stored.end(), prompt.begin(), prompt.end()).first - stored.begin();
    const auto goes_on_with = [&](const std::string &text, const std::string &line_end) {
        return text.compare(at, line_end.size(), line_end) == 0;
    };
    if (goes_on_with(stored, "\n") && goes_on_with(prompt, "\r\n")) {
        return "line ends: the prompt has CRLF where the stored one has LF";
    }
    if (goes_on_with(stored, "\r\n") && goes_on_with(prompt, "\n")) {
        return "line ends: the prompt has LF where the stored one has CRLF";
    }
    return std::nullopt;
}

// The fields that say how the prompt leaves the `stored` ones at `position`.
Json explain_fork(const IdentifiedPrompt &named, size_t position, const std::vector<NearbyPrompt> &stored,
                  bool can_reuse_edits) {
    const Json fork = describe_fork(named, position, continuation_at(stored, position));
    Json fields{{"fork", fork}};
    if (const std::optional<std::string> cause = line_end_cause(fork.at("stored"), fork.at("prompt"))) {
        fields["cause"] = *cause;
    } else if (const std::optional<Json> change = describe_change(named, stored, can_reuse_edits)) {
        fields["change"] = *change;
    }
    return fields;
}

// A host matches a prompt that came as text in the tokens that are stored, such as those of a generated answer.
IdentifiedPrompt in_stored_tokens(const store::Store &store, IdentifiedPrompt named, Level level) {
    const std::optional<RootMatch> own = find_closest_roots(store, named, level).own;
    if (!own) {
        return named;
    }
    const TokenTexts texts(*named.tokenizer);
    Tokens &tokens = named.prompt.tokens;
    store::Match match = own->at_any_level;
    while (match.length() < tokens.size()) {
        Tokenization best{tokens, match.length()};
        for (const NearbyPrompt &stored : prompts_forking_near(store, own->root.id, match, tokens, match.length())) {
            Tokens known = prefix_of(tokens, stored.fork);
            known.insert(known.end(), stored.rest.begin(), stored.rest.end());
            Tokenization other = retokenize_as(tokens, known, texts);
            if (other.n_unknown() < best.n_unknown()) {
                best = std::move(other);
            }
        }
        store::Match longer = store.match(own->root.id, best.tokens, {Level::replay});
        if (best.tokens.size() - longer.length() >= tokens.size() - match.length()) {
            break;
        }
        tokens = std::move(best.tokens);
        match = std::move(longer);
    }
    return named;
}

// Returns the last request in the log that had this prompt, and left the stored ones. The log holds no tokens, so a
// request is known by its length and by the edge that it added to the trie.
std::optional<Json> find_logged_miss(const store::Store &store, const RootMatch &match, const Tokens &tokens) {
    std::vector<store::Link> path = match.at_any_level.path;
    path.push_back(store::Link::at_root(match.root.id));
    const std::vector<Json> records = read_request_log(store);
    for (auto record = records.rbegin(); record != records.rend(); ++record) {
        const size_t position = record->value("position", tokens.size());
        const auto is_branch_of = [&](const store::Link &link) {
            return store::edge_key(link.id, position, tokens[position]).hex() == record->value("branch", "");
        };
        if (record->at("prompt_tokens") == tokens.size() && position < match.n_stored() &&
            std::any_of(path.begin(), path.end(), is_branch_of)) {
            return *record;
        }
    }
    return std::nullopt;
}

// A request that missed is stored by the time that its user asks why.
std::optional<Json> explain_earlier_miss(const store::Store &store, const RootMatch &match,
                                         const IdentifiedPrompt &named) {
    const std::optional<Json> record = find_logged_miss(store, match, named.prompt.tokens);
    if (!record || (record->at("reason") != reasons::kDiffers && record->at("reason") != reasons::kNoCheckpoint)) {
        return std::nullopt;
    }
    const size_t position = record->at("position");
    const std::vector<NearbyPrompt> stored =
        prompts_forking_near(store, match.root.id, match.at_any_level, named.prompt.tokens, position);
    if (continuation_at(stored, position).empty()) {
        return std::nullopt;
    }
    Json miss{{"time", record->at("time")}};
    miss.update(explain_fork(named, position, stored, !match.root.needs_checkpoints));
    return miss;
}

} // namespace

Json explain_lookup(const store::Store &store, const IdentifiedPrompt &as_given, Level level) {
    const IdentifiedPrompt named = in_stored_tokens(store, as_given, level);
    const size_t n_prompt = named.prompt.size();
    const ClosestRoots closest = find_closest_roots(store, named, level);
    const std::optional<RootMatch> &own = closest.own;
    const size_t n_stored = own ? own->n_stored() : 0;
    std::vector<NearbyPrompt> stored;
    if (own && n_stored < n_prompt) {
        stored = prompts_forking_near(store, own->root.id, own->at_any_level, named.prompt.tokens, n_stored);
    }
    const bool has_continuation = !continuation_at(stored, n_stored).empty();

    Json report{{"prompt_tokens", n_prompt}, {"stored_tokens", own ? own->n_restorable : 0}};
    report.update(find_reason(closest, n_prompt, level, has_continuation));
    if (n_stored > 0) {
        const double probability = store::Probabilities(store).of(own->root.id, own->at_any_level.path);
        report["probability"] = probability;
        report["prefix_bits"] = prefix_bits(probability);
    }
    if (n_stored < n_prompt && (n_stored > 0 || has_continuation)) {
        report.update(explain_fork(named, n_stored, stored, !own->root.needs_checkpoints));
    } else if (const std::optional<Json> miss = own ? explain_earlier_miss(store, *own, named) : std::nullopt) {
        report["earlier_miss"] = *miss;
    }
    return report;
}

} // namespace kvseq
