#include "cli/engine.h"

#include "base/log.h"
#include "base/threads.h"
#include "host/save_queue.h"

#include <iostream>

namespace kvseq::cli {
namespace {

using host::api;

constexpr size_t kOpenEndedTokens = 4096; // room for an answer of no stated length

// llama.cpp's default chain.
llama_sampler *make_sampler(const Arguments &arguments) {
    const auto temperature = static_cast<float>(arguments.number("temp", 0.8, 0, 100));
    const auto seed = static_cast<uint32_t>(arguments.integer("seed", -1, -1, UINT32_MAX));
    host::capture_llama_log();
    if (temperature == 0) {
        return api().llama_sampler_init_greedy();
    }
    llama_sampler *chain = api().llama_sampler_chain_init(api().llama_sampler_chain_default_params());
    for (llama_sampler *step : {api().llama_sampler_init_top_k(40), api().llama_sampler_init_top_p(0.95F, 1),
                                api().llama_sampler_init_min_p(0.05F, 1), api().llama_sampler_init_temp(temperature),
                                api().llama_sampler_init_dist(seed)}) {
        api().llama_sampler_chain_add(chain, step);
    }
    return chain;
}

} // namespace

Engine::Engine(const Arguments &arguments)
    : arguments_(arguments), sampler_(make_sampler(arguments)), model_(arguments.options, false) {}

void Engine::reserve(size_t n_prompt, int64_t most) {
    const size_t chosen = arguments_.options.n_ctx, limit = chosen ? chosen : model_.trained_context();
    if (n_prompt > limit) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt is longer than the context: ", n_prompt, " tokens against ", limit,
             chosen ? "; raise -c" : ", the model's own limit");
    }
    const size_t room = most < 0 ? kOpenEndedTokens : static_cast<size_t>(most);
    if (runner_ && std::min(limit, n_prompt + room / 2) <= n_ctx_) {
        return;
    }
    cache_.reset(); // a chat that outgrows its context comes back from the cache
    held_.clear();
    n_ctx_ = chosen ? chosen : std::min(limit, n_prompt + room);
    llama_context_params params = model_.context_params(n_ctx_);
    params.no_perf = false;
    params.n_outputs_max = 1;
    runner_.emplace(model_, params);
    if (!arguments_.has("no-cache")) {
        kvseq_cache *cache = nullptr;
        if (kvseq_attach(&arguments_.options, runner_->get(), &runner_->params(), &cache) != KVSEQ_OK) {
            warn("running without the cache: ", kvseq_last_error());
        }
        cache_.reset(cache);
    }
}

void Engine::rewind_for(const Tokens &prompt) {
    const size_t shared = std::min(host::common_prefix(held_, prompt), prompt.size() - 1);
    if (shared < held_.size()) {
        llama_memory_t memory = api().llama_get_memory(runner_->get());
        const bool kept =
            kvseq_can_rewind(cache_.get()) && api().llama_memory_seq_rm(memory, 0, static_cast<int32_t>(shared), -1);
        held_.resize(kept ? shared : 0);
    }
    if (held_.empty()) {
        runner_->clear();
    }
}

void Engine::evaluate(const Tokens &tokens, size_t last, bool wants_logits) {
    runner_->evaluate(tokens, held_.size(), last, wants_logits ? last - 1 : last);
    held_.insert(held_.end(), tokens.data() + held_.size(), tokens.data() + last);
}

void Engine::save() {
    if (cache_ && kvseq_save(cache_.get(), 0, held_.data(), held_.size()) != KVSEQ_OK) {
        warn("not stored: ", kvseq_last_error());
    }
}

Engine::Outcome Engine::complete(const Tokens &prompt, int64_t most, bool stream) {
    if (prompt.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt has no tokens");
    }
    reserve(prompt.size(), most);
    Outcome outcome;
    const Stopwatch waiting;
    rewind_for(prompt);
    outcome.cached = held_.size();
    if (cache_) {
        check(kvseq_restore(cache_.get(), 0, prompt.data(), prompt.size(), held_.size(), &outcome.cached));
        held_.assign(prompt.data(), prompt.data() + outcome.cached);
    }

    // The last token always goes alone, so that a hit and a miss round alike from there on.
    const Stopwatch prefilling;
    api().llama_perf_context_reset(runner_->get());
    while (held_.size() + 1 < prompt.size() && !interrupted()) {
        evaluate(prompt, std::min<size_t>(held_.size() + host::Runner::kBatch, prompt.size() - 1), false);
    }
    kvseq_note_prefill(cache_.get(), held_.size() - outcome.cached, prefilling.seconds());
    const bool rewinds = kvseq_can_rewind(cache_.get());
    if (!rewinds) {
        save();
    }
    if (!interrupted()) {
        evaluate(prompt, prompt.size(), true);
        // llama.cpp counts batches of one token apart, and reports at least 1 of the others.
        const llama_perf_context_data counted = api().llama_perf_context(runner_->get());
        outcome.evaluated = counted.n_eval + (counted.n_p_eval > 1 ? counted.n_p_eval : 0);
        outcome.first_token_seconds = waiting.seconds();
        generate(most, stream, outcome);
    }
    if (rewinds || outcome.generated > 1) {
        save();
    }
    return outcome;
}

void Engine::generate(int64_t most, bool stream, Outcome &outcome) {
    Tokens tokens = held_;
    while (static_cast<int64_t>(outcome.generated) != most && tokens.size() <= n_ctx_ && !interrupted() && std::cout) {
        if (tokens.size() > held_.size()) {
            evaluate(tokens, tokens.size(), true);
        }
        const llama_token token = api().llama_sampler_sample(sampler_.get(), runner_->get(), -1);
        if (api().llama_vocab_is_eog(model_.vocabulary(), token)) {
            return;
        }
        const std::string piece = model_.piece(token, false);
        if (stream) {
            std::cout << piece << std::flush;
        }
        outcome.text += piece;
        ++outcome.generated;
        tokens.push_back(token);
    }
    if (tokens.size() > n_ctx_ && static_cast<int64_t>(outcome.generated) != most) {
        note("stopped at the end of the context, ", n_ctx_, " tokens; -c sets it");
    }
}

void Engine::confirm_stored(const Tokens &prompt, bool pin) {
    if (!cache_) {
        fail(KVSEQ_ERR_MODEL, "nothing was stored");
    }
    check(kvseq_confirm(cache_.get(), prompt.data(), prompt.size() - !kvseq_can_rewind(cache_.get()), pin));
}

} // namespace kvseq::cli
