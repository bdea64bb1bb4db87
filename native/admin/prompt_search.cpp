#include "admin/prompt_search.h"

#include "cache/root.h"

#include <set>

namespace kvseq {
namespace {

// A host may run a model past its trained context, so a prompt may have this many tokens whatever the model.
constexpr uint32_t kAlwaysAllowedTokens = 1 << 18;

Json differences_between(const Json &stored, const Json &requested) {
    std::set<std::string> names;
    for (const Json &parts : {stored, requested}) {
        for (const auto &part : parts.items()) {
            names.insert(part.key());
        }
    }
    Json differences = Json::array();
    for (const std::string &name : names) {
        const Json stored_value = stored.value(name, Json());
        const Json requested_value = requested.value(name, Json());
        if (stored_value != requested_value) {
            differences.push_back({{"part", name}, {"stored", stored_value}, {"requested", requested_value}});
        }
    }
    return differences;
}

} // namespace

IdentifiedPrompt identify_prompt(const Settings &settings, const std::string &text,
                                 const TokenizerLoader &load_tokenizer) {
    std::shared_ptr<const Tokenizer> tokenizer = load_tokenizer(settings.model);
    if (text.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt is empty");
    }
    ModelFacts facts = ModelFacts::read(settings.model);
    const size_t limit = std::max({settings.model.context.n_ctx, facts.trained_context, kAlwaysAllowedTokens});
    Prompt prompt{tokenizer->tokenize_prompt(text, limit)};

    Settings sized = settings; // LongRoPE's factors depend on the context's size
    if (sized.model.context.n_ctx == 0) {
        sized.model.context.n_ctx = prompt.size();
    }
    Identity identity = Identity::of(sized, facts);
    return {std::move(tokenizer), std::move(facts), std::move(prompt), std::move(identity)};
}

std::vector<StoredRoot> stored_roots(const store::Store &store, const Identity &identity) {
    std::vector<store::Row> rows;
    store.query([&](store::Index &index) { rows = index.of_kind(store::Kind::root); });
    std::vector<StoredRoot> roots;
    for (const store::Row &row : rows) {
        const Json description = describe_root(store, row.id);
        const Json parts = description.value("identity", Json::object());
        if (parts.value("approximate", false)) {
            continue;
        }
        const auto &aliases = identity.aliases;
        const bool is_alias = std::find(aliases.begin(), aliases.end(), parts) != aliases.end();
        StoredRoot root;
        root.id = row.id;
        root.differences = is_alias ? Json::array() : differences_between(parts, identity.parts);
        root.needs_checkpoints = description.value("checkpoints", false);
        roots.push_back(std::move(root));
    }
    return roots;
}

std::vector<store::Match> paths_holding(const store::Store &store, const IdentifiedPrompt &named,
                                        const std::set<Digest> &hidden_profiles) {
    std::vector<store::Match> paths;
    for (const StoredRoot &root : stored_roots(store, named.identity)) {
        if (!root.differences.empty()) {
            continue;
        }
        for (const Level level : {Level::lossless, Level::high, Level::compact, Level::replay}) {
            store::Match match = store.match(root.id, named.prompt.tokens, {level, hidden_profiles});
            if (match.length() == named.prompt.size() && match.path.back().level == level) {
                paths.push_back(std::move(match));
            }
        }
    }
    return paths;
}

} // namespace kvseq
