#include "cli/speculation.h"

#include "cli/commands.h"

#include <cmath>

namespace kvseq::cli {
namespace {

constexpr size_t kMostFromModel = 8;
constexpr double kLeastChance = 0.6; // at which the draft model goes on

} // namespace

Speculation::Speculation(const Arguments &arguments, const LlamaModel &target) {
    bool uses_model = false;
    std::istringstream types(arguments.value("spec-type", arguments.has("model-draft") ? "draft-simple" : "none"));
    for (std::string type; std::getline(types, type, ',');) {
        if (type != "kvseq-trie" && type != "draft-simple" && type != "none") {
            throw UsageError("unknown --spec-type '" + type + "': use kvseq-trie, draft-simple or none");
        }
        uses_trie_ |= type == "kvseq-trie";
        uses_model |= type == "draft-simple" || (type != "none" && arguments.has("model-draft"));
    }
    if (uses_trie_ && arguments.has("no-cache")) {
        throw UsageError("kvseq-trie drafts from the cache, so it cannot go with --no-cache");
    }
    if (const Predictor predictor = arguments.options.cache.predictor;
        predictor == Predictor::topk || (predictor == Predictor::draft && !uses_model)) {
        throw UsageError("a cache takes --predictor linear, or draft with -md");
    }
    if (uses_model) {
        arguments.require("model-draft");
        static_cast<Settings &>(options_) = arguments.options.for_draft_model();
        require_same_vocabulary(target, model_.emplace(options_.model, options_.compute));
        n_vocabulary_ = std::min(libllama().llama_vocab_n_tokens(target.vocabulary()),
                                 libllama().llama_vocab_n_tokens(model_->vocabulary()));
    }
    for (const LlamaModel *model : {&target, model_ ? &*model_ : &target}) {
        if (is_on() &&
            (libllama().llama_model_is_recurrent(model->get()) || libllama().llama_model_is_hybrid(model->get()))) {
            fail(KVSEQ_ERR_MODEL, model->options().path.string(),
                 " has recurrent state, which cannot take back a wrong draft");
        }
    }
}

void Speculation::attach(kvseq_cache *cache, uint32_t n_ctx) {
    held_.clear();
    if (model_) {
        runner_.emplace(*model_, model_->context_params(n_ctx));
        if (cache) {
            check(kvseq_attach_draft(cache, &options_, runner_->get(), &runner_->params(), 0));
        }
    }
}

void Speculation::evaluate(const Tokens &tokens, size_t count, bool wants_logits) {
    held_.resize(std::min(common_prefix(held_, tokens), count - wants_logits));
    libllama().llama_memory_seq_rm(libllama().llama_get_memory(runner_->get()), 0, static_cast<llama_pos>(held_.size()),
                                   -1);
    while (held_.size() < count) {
        const size_t last = std::min<size_t>(count, held_.size() + LlamaContext::kBatch);
        runner_->evaluate(tokens, held_.size(), last, wants_logits && last == count ? last - 1 : last);
        held_ = first_of(tokens, last);
    }
}

void Speculation::follow(const Tokens &tokens, size_t count) {
    if (runner_) {
        evaluate(tokens, count, false);
    }
}

Tokens Speculation::guess(kvseq_cache *cache, const Tokens &tokens, size_t most) {
    Tokens guessed(uses_trie_ && cache ? std::min(most, kMostTokens) : 0);
    guessed.resize(
        guessed.empty() ? 0 : kvseq_draft(cache, 0, tokens.data(), tokens.size(), guessed.data(), guessed.size()));
    if (!guessed.empty() || !runner_) {
        return guessed;
    }
    for (Tokens longer = tokens; guessed.size() < std::min(most, kMostFromModel);) {
        evaluate(longer, longer.size(), true);
        const float *logits = libllama().llama_get_logits_ith(runner_->get(), -1);
        const float *best = std::max_element(logits, logits + n_vocabulary_);
        double odds = 0;
        std::for_each(logits, logits + n_vocabulary_, [&](float logit) { odds += std::exp(logit - *best); });
        if (odds * kLeastChance > 1) {
            break;
        }
        guessed.push_back(longer.emplace_back(best - logits));
    }
    return guessed;
}

} // namespace kvseq::cli
