#include "cli/speculation.h"

#include "base/error.h"
#include "cli/sequence.h"

#include <algorithm>
#include <sstream>

namespace kvseq::cli {
namespace {

constexpr size_t kMaxDraftTokens = 48; // A draft from the trie is almost free, so it may be long.

struct DraftSources {
    bool trie = false;
    bool draft_model = false;
};

DraftSources parse_spec_types(const Arguments &arguments) {
    const bool has_draft_model = arguments.has("model-draft");
    std::istringstream types(arguments.value("spec-type", has_draft_model ? "draft-simple" : "none"));
    DraftSources sources;
    std::string type;
    while (std::getline(types, type, ',')) {
        if (type == "kvseq-trie") {
            sources.trie = true;
            if (has_draft_model) {
                sources.draft_model = true;
            }
        } else if (type == "draft-simple") {
            sources.draft_model = true;
        } else if (type != "none") {
            throw UsageError("unknown --spec-type '" + type + "': use kvseq-trie, draft-simple or none");
        }
    }
    return sources;
}

void check_flags_against(const DraftSources &sources, const Arguments &arguments) {
    if (sources.trie && arguments.has("no-cache")) {
        throw UsageError("kvseq-trie drafts from the cache, so it cannot go with --no-cache");
    }
    const Predictor predictor = arguments.options().cache.predictor;
    if (predictor == Predictor::topk || (predictor == Predictor::draft && !sources.draft_model)) {
        throw UsageError("this command takes --predictor linear, or draft with -md");
    }
    if (sources.draft_model) {
        arguments.require("model-draft");
    }
}

void require_rewindable(const LlamaModel &model) {
    if (has_recurrent_state(model.get())) {
        fail(KVSEQ_ERR_MODEL, model.options().path.string(),
             " has recurrent state, which cannot take back a wrong draft");
    }
}

Tokens draft_from_trie(kvseq_cache *cache, const Tokens &tokens, size_t max_tokens) {
    Tokens draft_tokens(std::min(max_tokens, kMaxDraftTokens));
    const size_t n_drafted =
        kvseq_draft(cache, kSequenceId, tokens.data(), tokens.size(), draft_tokens.data(), draft_tokens.size());
    draft_tokens.resize(n_drafted);
    return draft_tokens;
}

} // namespace

Speculation::Speculation(const Arguments &arguments, const LlamaModel &target) {
    const DraftSources sources = parse_spec_types(arguments);
    check_flags_against(sources, arguments);

    uses_trie_ = sources.trie;
    if (sources.draft_model) {
        draft_model_.emplace(arguments.options(), target);
    }
    if (is_on()) {
        require_rewindable(target);
    }
    if (draft_model_) {
        require_rewindable(draft_model_->model());
    }
}

size_t Speculation::max_draft_tokens() const { return is_on() ? kMaxDraftTokens : 0; }

Tokens Speculation::draft(kvseq_cache *cache, const Tokens &tokens, size_t max_tokens) {
    Tokens draft_tokens;
    if (uses_trie_ && cache && max_tokens > 0) {
        draft_tokens = draft_from_trie(cache, tokens, max_tokens);
    }
    if (draft_tokens.empty() && draft_model_) {
        draft_tokens = draft_model_->draft(tokens, max_tokens);
    }
    return draft_tokens;
}

void Speculation::create_context(kvseq_cache *cache, uint32_t n_ctx) {
    if (draft_model_) {
        draft_model_->create_context(cache, n_ctx);
    }
}

void Speculation::catch_up(const Tokens &tokens, size_t n_tokens) {
    if (draft_model_) {
        draft_model_->catch_up(tokens, n_tokens);
    }
}

void Speculation::note_restored(const Tokens &tokens) {
    if (draft_model_) {
        draft_model_->note_restored(tokens);
    }
}

} // namespace kvseq::cli
