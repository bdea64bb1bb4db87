#include "admin/why.h"

#include "store/branches.h"

#include <cmath>

#include <set>

namespace kvseq {
namespace {

constexpr size_t kContextTokens = 16; // shown on each side of a fork

Json differences(const Json &stored, const Json &wanted) {
    std::set<std::string> names;
    for (const Json &parts : {stored, wanted}) {
        for (const auto &part : parts.items()) {
            names.insert(part.key());
        }
    }
    Json found = Json::array();
    for (const std::string &name : names) {
        if (stored.value(name, Json()) != wanted.value(name, Json())) {
            found.push_back(
                {{"part", name}, {"stored", stored.value(name, Json())}, {"requested", wanted.value(name, Json())}});
        }
    }
    return found;
}

// Null unless the first difference between the two is how a line ends.
const char *line_end_cause(const std::string &stored, const std::string &prompt) {
    const size_t at = std::mismatch(stored.begin(), stored.end(), prompt.begin(), prompt.end()).first - stored.begin();
    const auto has = [&](const std::string &text, const std::string &end) {
        return text.compare(at, end.size(), end) == 0;
    };
    if (has(stored, "\n") && has(prompt, "\r\n")) {
        return "line ends: the prompt has CRLF where the stored one has LF";
    }
    if (has(stored, "\r\n") && has(prompt, "\n")) {
        return "line ends: the prompt has LF where the stored one has CRLF";
    }
    return nullptr;
}

} // namespace

PromptSearch::PromptSearch(const Settings &settings, const std::string &prompt)
    : level_(settings.level), store_(settings.store()), vocabulary_(settings, true) {
    if (prompt.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt is empty");
    }
    const ModelFacts facts = vocabulary_.facts();
    tokens_ = vocabulary_.tokenize_prompt(prompt, longest_stored_prompt(settings, facts));
    const Identity identity = Identity::for_prompt(settings, facts, tokens_.size());
    std::vector<store::Row> roots;
    store_.query([&](store::Index &index) { roots = index.of_kind(store::Kind::root); });
    for (const store::Row &root : roots) {
        const Json description = describe_root(store_, root.id), parts = description.value("identity", Json::object());
        const bool is_alias = std::count(identity.aliases.begin(), identity.aliases.end(), parts) != 0;
        Candidate candidate{root.id, is_alias ? Json::array() : differences(parts, identity.parts),
                            store_.match(root.id, tokens_, {level_}), store_.match(root.id, tokens_, {Level::replay})};
        candidate.needs_checkpoint = description.value("checkpoints", false);
        if (candidate.needs_checkpoint) {
            const auto snapshot = store_.snapshot(candidate.at_any, {level_});
            candidate.at_level = candidate.at_any;
            candidate.at_level.cut(snapshot ? snapshot->begin : 0);
        }
        candidates_.push_back(std::move(candidate));
    }
}

Tokens PromptSearch::stored_continuation(const Candidate &candidate) const {
    const store::Match &match = candidate.at_any;
    Tokens tokens;
    Digest at = match.path.empty() ? candidate.root : match.path.back().id;
    while (tokens.size() < kContextTokens) {
        const auto position = static_cast<uint32_t>(match.length() + tokens.size());
        const store::Header header = store::read_header(store_.config().record(at));
        if (position < header.end()) {
            tokens.insert(tokens.end(), header.tokens.begin() + (position - header.begin), header.tokens.end());
            continue;
        }
        std::optional<store::Row> hottest;
        store_.query([&](store::Index &index) {
            for (const store::Row &child : index.children(at, position)) {
                if (child.kind == store::Kind::chunk && (!hottest || child.heat > hottest->heat)) {
                    hottest = child;
                }
            }
        });
        if (!hottest) {
            break;
        }
        at = hottest->id;
    }
    return tokens;
}

Json PromptSearch::explain() const {
    const Candidate *own = nullptr, *other = nullptr;
    for (const Candidate &candidate : candidates_) {
        const Candidate *&best = candidate.differences.empty() ? own : other;
        const auto rank = [](const Candidate &c) {
            return std::pair(c.at_any.length(), -static_cast<int>(c.differences.size()));
        };
        best = !best || rank(candidate) > rank(*best) ? &candidate : best;
    }
    const size_t usable = own ? own->at_level.length() : 0, known = own ? own->at_any.length() : 0;
    Json report{{"prompt_tokens", tokens_.size()}, {"stored_tokens", usable}, {"reason", "empty"}};
    const Tokens continuation = own && known < tokens_.size() ? stored_continuation(*own) : Tokens();
    if (usable + (own && own->needs_checkpoint) >= tokens_.size()) {
        report["reason"] = "hit";
    } else if (other && other->at_any.length() > known) {
        report["reason"] = "identity";
        report["other_tokens"] = other->at_any.length();
        report["differences"] = other->differences;
    } else if (known > usable) {
        const Level level = own->at_any.path.back().level;
        report["reason"] = own->needs_checkpoint && (level <= level_ || level == Level::replay) ? "no_rewind" : "level";
        report["other_tokens"] = known;
        report["stored_level"] = name_of(level);
    } else if (known > 0 || !continuation.empty()) {
        report["reason"] = continuation.empty() ? "continues" : "diverges";
    }
    if (known > 0) { // the paper's trie metric: how surprising it is that two prompts agree this far
        const double chance = store::Probabilities(store_).of(own->root, own->at_any.path);
        report["probability"] = chance;
        report["prefix_bits"] = std::max(0.0, -std::log2(chance));
    }
    if (known < tokens_.size() && (known > 0 || !continuation.empty())) {
        const std::string shared = vocabulary_.text(tokens_, 0, known);
        report["fork"] = {{"token", known},
                          {"line", 1 + std::count(shared.begin(), shared.end(), '\n')},
                          {"before", vocabulary_.text(tokens_, known - std::min(known, kContextTokens), known)},
                          {"stored", vocabulary_.text(continuation, 0, kContextTokens)},
                          {"prompt", vocabulary_.text(tokens_, known, known + kContextTokens)}};
        if (const char *cause = line_end_cause(report["fork"]["stored"], report["fork"]["prompt"])) {
            report["cause"] = cause;
        }
    }
    return report;
}

std::vector<store::Match> PromptSearch::holders() const {
    std::vector<store::Match> found;
    for (const Candidate &candidate : candidates_) {
        for (const Level level : {Level::lossless, Level::high, Level::compact, Level::replay}) {
            store::Match match =
                candidate.differences.empty() ? store_.match(candidate.root, tokens_, {level}) : store::Match();
            if (match.length() == tokens_.size() && match.path.back().level == level) {
                found.push_back(std::move(match));
            }
        }
    }
    return found;
}

} // namespace kvseq
