#include "session/scopes.h"

namespace kvseq {
namespace {

constexpr size_t kMaxScopes = 16;
constexpr size_t kMaxRecentSequences = 8;

CacheOptions in_namespace(CacheOptions options, const std::string &name_space) {
    options.name_space = name_space;
    return options;
}

// A profile key is the identity without its namespace.
bool computes_same_kv(const Identity &a, const Identity &b) { return a.profile_key() == b.profile_key(); }

} // namespace

void Scope::remember(const Tokens &sequence) {
    recent_sequences.remove_if(
        [&](const Tokens &earlier) { return common_prefix(earlier, sequence) == earlier.size(); });
    recent_sequences.push_front(sequence);
    if (recent_sequences.size() > kMaxRecentSequences) {
        recent_sequences.pop_back();
    }
}

Scopes::Scopes(std::shared_ptr<CacheResources> resources, const HostContext &target, FileDigests &files)
    : resources_(std::move(resources)), target_(target), files_(files),
      attached_identity_(target.model, target.cache, target.facts, files) {}

void Scopes::set_draft_model(const HostContext &draft_model) {
    draft_model_ = &draft_model;
    scopes_.clear();
}

std::shared_ptr<Scope> Scopes::find_or_add(const RequestOptions &request, SeqId sequence) {
    ModelOptions model = target_.model;
    model.loras = request.loras;
    const Identity identity(model, in_namespace(target_.cache, request.name_space), target_.facts, files_);

    const auto known = std::find_if(scopes_.begin(), scopes_.end(), [&](const std::shared_ptr<Scope> &scope) {
        return scope->target_cache->identity().parts == identity.parts;
    });
    if (known != scopes_.end()) {
        scopes_.splice(scopes_.begin(), scopes_, known);
        return scopes_.front();
    }

    auto scope = std::make_shared<Scope>();
    const StateFormat format = format_for(identity, sequence);
    scope->target_cache = std::make_shared<const PrefixCache>(resources_, identity, target_.facts, model.path, format);
    scope->approximate_cache =
        std::make_shared<const PrefixCache>(resources_, identity.approximate(), target_.facts, model.path, format);
    if (draft_model_) {
        scope->draft_cache = make_draft_cache(request, identity);
    }
    scopes_.push_front(scope);
    if (scopes_.size() > kMaxScopes) {
        scopes_.pop_back();
    }
    return scope;
}

// LoRAs change the fingerprint, and a namespace does not.
StateFormat Scopes::format_for(const Identity &identity, SeqId sequence) const {
    if (computes_same_kv(identity, attached_identity_)) {
        return target_.engine->format();
    }
    for (const std::shared_ptr<Scope> &scope : scopes_) {
        if (computes_same_kv(identity, scope->target_cache->identity())) {
            return scope->target_cache->format();
        }
    }
    return target_.engine->probe(sequence);
}

std::shared_ptr<const PrefixCache> Scopes::make_draft_cache(const RequestOptions &request,
                                                            const Identity &target) const {
    const HostContext &draft = *draft_model_;
    Identity identity(draft.model, in_namespace(draft.cache, request.name_space), draft.facts, files_);
    if (draft.reads_target) {
        identity.depend_on(target);
    }
    return std::make_shared<const PrefixCache>(resources_, identity, draft.facts, draft.model.path,
                                               draft.engine->format());
}

} // namespace kvseq
