#include "cli/generator.h"

#include "base/log.h"
#include "base/threads.h"

#include <iostream>

namespace kvseq::cli {
namespace {

constexpr size_t kOpenEndedTokens = 4096; // room for an answer of no stated length

// llama.cpp's default chain.
llama_sampler *make_sampler(const Arguments &arguments) {
    const auto temperature = static_cast<float>(arguments.number("temp", 0.8, 0, 100));
    const auto seed = static_cast<uint32_t>(arguments.integer("seed", -1, -1, UINT32_MAX));
    capture_llama_log();
    if (temperature == 0) {
        return libllama().llama_sampler_init_greedy();
    }
    llama_sampler *chain = libllama().llama_sampler_chain_init(libllama().llama_sampler_chain_default_params());
    for (llama_sampler *step :
         {libllama().llama_sampler_init_top_k(40), libllama().llama_sampler_init_top_p(0.95F, 1),
          libllama().llama_sampler_init_min_p(0.05F, 1), libllama().llama_sampler_init_temp(temperature),
          libllama().llama_sampler_init_dist(seed)}) {
        libllama().llama_sampler_chain_add(chain, step);
    }
    return chain;
}

} // namespace

Generator::Generator(const Arguments &arguments)
    : arguments_(arguments), sampler_(make_sampler(arguments)),
      model_(arguments.options.model, arguments.options.compute), speculation_(arguments, model_) {}

void Generator::reserve(size_t n_prompt, int64_t most) {
    require_room(n_prompt, limit(), advice());
    const size_t chosen = arguments_.options.model.context.n_ctx;
    const size_t room = most < 0 ? kOpenEndedTokens : static_cast<size_t>(most);
    if (runner_ && std::min(limit(), n_prompt + room / 2) <= n_ctx_) {
        return;
    }
    cache_.reset(); // a chat that outgrows its context comes back from the cache
    held_.clear();
    n_ctx_ = chosen ? chosen : std::min(limit(), n_prompt + room);
    llama_context_params params = model_.context_params(n_ctx_);
    params.no_perf = false;
    params.n_outputs_max = params.n_outputs_max_per_seq = speculation_.is_on() ? Speculation::kMostTokens + 1 : 1;
    runner_.emplace(model_, params);
    if (!arguments_.has("no-cache")) {
        kvseq_cache *cache = nullptr;
        if (kvseq_attach(&arguments_.options, runner_->get(), &runner_->params(), &cache) != KVSEQ_OK) {
            warn("running without the cache: ", kvseq_last_error());
        }
        cache_.reset(cache);
    }
    speculation_.attach(cache_.get(), n_ctx_);
}

void Generator::evaluate(const Tokens &tokens, size_t last, size_t logits_from) {
    runner_->evaluate(tokens, held_.size(), last, logits_from);
    held_.insert(held_.end(), tokens.data() + held_.size(), tokens.data() + last);
}

void Generator::save() {
    speculation_.follow(held_, held_.size());
    if (cache_ && kvseq_save(cache_.get(), 0, held_.data(), held_.size()) != KVSEQ_OK) {
        warn("not stored: ", kvseq_last_error());
    }
}

// The last token always goes alone, so that a hit and a miss round alike from there on.
void Generator::read_prompt(const Tokens &prompt, Outcome &outcome) {
    if (cache_) {
        held_.resize(std::min(common_prefix(held_, prompt), prompt.size() - 1));
        check(kvseq_begin(cache_.get(), 0, nullptr, prompt.data(), prompt.size(), held_.size()));
    } else {
        held_.clear();
        runner_->clear();
    }
    libllama().llama_perf_context_reset(runner_->get());
    size_t n_evaluated = 0;
    double seconds = 0;
    while (held_.size() < prompt.size() && !interrupted()) {
        kvseq_step step{held_.size(), held_.size(), prompt.size(), 0, 0};
        if (cache_) {
            check(kvseq_advance(cache_.get(), 0, held_.size(), -1, &step));
            held_ = first_of(prompt, step.n_ready);
            speculation_.assume(prompt, step.n_ready);
        }
        const Stopwatch prefilling;
        const size_t last =
            std::min({step.stop, held_.size() + LlamaContext::kBatch, std::max(prompt.size() - 1, held_.size() + 1)});
        n_evaluated += last - held_.size();
        evaluate(prompt, last, prompt.size() - 1);
        speculation_.follow(prompt, last);
        seconds += prefilling.seconds();
    }
    kvseq_note_prefill(cache_.get(), n_evaluated, seconds);
    outcome.cached = held_.size() - std::min(n_evaluated, held_.size());
}

Generator::Outcome Generator::complete(const Tokens &prompt, int64_t most, bool stream) {
    if (prompt.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt has no tokens");
    }
    reserve(prompt.size(), most);
    Outcome outcome;
    const Stopwatch waiting;
    read_prompt(prompt, outcome);
    if (held_.size() == prompt.size()) {
        // llama.cpp counts batches of one token apart, and reports at least 1 of the others.
        const llama_perf_context_data counted = libllama().llama_perf_context(runner_->get());
        outcome.evaluated = counted.n_eval + (counted.n_p_eval > 1 ? counted.n_p_eval : 0);
        outcome.first_token_seconds = waiting.seconds();
        generate(most, stream, outcome);
    }
    save();
    return outcome;
}

void Generator::generate(int64_t most, bool stream, Outcome &outcome) {
    Tokens tokens = held_;
    int32_t row = -1; // of the logits that follow `tokens`, while those are held
    const auto left = [&] { return static_cast<size_t>(most) - outcome.generated; };
    while (left() > 0 && tokens.size() <= n_ctx_ && !interrupted() && std::cout) {
        if (common_prefix(tokens, held_) < tokens.size()) {
            take_back(tokens.size() - 1);
            Tokens guessed = speculation_.guess(cache_.get(), tokens, std::min(left() - 1, n_ctx_ - tokens.size()));
            outcome.drafted += guessed.size();
            guessed.insert(guessed.begin(), tokens.begin(), tokens.end());
            evaluate(guessed, guessed.size(), 0);
            row = 0;
        } else if (outcome.generated > 0) {
            ++row;
            ++outcome.accepted;
        }
        const llama_token token = libllama().llama_sampler_sample(sampler_.get(), runner_->get(), row);
        if (libllama().llama_vocab_is_eog(model_.vocabulary(), token)) {
            break;
        }
        const std::string piece = model_.tokenizer().visible_piece(token);
        if (stream) {
            std::cout << piece << std::flush;
        }
        outcome.text += piece;
        ++outcome.generated;
        tokens.push_back(token);
    }
    take_back(common_prefix(tokens, held_));
    if (tokens.size() > n_ctx_ && left() > 0) {
        note("stopped at the end of the context, ", n_ctx_, " tokens; -c sets it");
    }
}

void Generator::take_back(size_t count) {
    if (count < held_.size()) {
        libllama().llama_memory_seq_rm(libllama().llama_get_memory(runner_->get()), 0, static_cast<llama_pos>(count),
                                       -1);
        held_.resize(count);
    }
}

void Generator::confirm_stored(const Tokens &prompt, bool pin) {
    if (!cache_) {
        fail(KVSEQ_ERR_MODEL, "nothing was stored");
    }
    check(kvseq_confirm(cache_.get(), prompt.data(), prompt.size(), pin));
}

} // namespace kvseq::cli
