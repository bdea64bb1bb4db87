#include "cli/generator.h"

#include "base/clock.h"
#include "base/log.h"
#include "cli/c_api.h"
#include "cli/interrupt.h"
#include "cli/sequence.h"

#include <algorithm>
#include <iostream>

namespace kvseq::cli {
namespace {

constexpr size_t kOpenEndedReplyTokens = 4096; // the room that is made for a reply with no limit

// Returns llama.cpp's default chain of samplers, with its default settings.
llama_sampler *make_sampler(const Arguments &arguments) {
    constexpr double kDefaultTemperature = 0.8;
    constexpr double kMaxTemperature = 100;
    constexpr int64_t kRandomSeed = -1; // As a uint32_t, this is LLAMA_DEFAULT_SEED.
    constexpr int32_t kTopK = 40;
    constexpr float kTopP = 0.95F;
    constexpr float kMinP = 0.05F;

    const auto temperature = static_cast<float>(arguments.number("temp", kDefaultTemperature, 0, kMaxTemperature));
    const auto seed = static_cast<uint32_t>(arguments.integer("seed", kRandomSeed, kRandomSeed, UINT32_MAX));

    const LlamaApi &llama = libllama();
    if (temperature == 0) {
        return llama.llama_sampler_init_greedy();
    }
    llama_sampler *chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params());
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_k(kTopK));
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_top_p(kTopP, /*min_keep=*/1));
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_min_p(kMinP, /*min_keep=*/1));
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_temp(temperature));
    llama.llama_sampler_chain_add(chain, llama.llama_sampler_init_dist(seed));
    return chain;
}

// Returns where the batch that starts at `first` ends. The prompt's last token always gets a batch of its own, as it
// does after a restore, so that a hit and a miss round alike from there on.
size_t end_of_prefill_batch(size_t first, size_t n_prompt) {
    const size_t last_token = n_prompt - 1;
    if (first >= last_token) {
        return first + 1;
    }
    return std::min(first + LlamaContext::kBatch, last_token);
}

} // namespace

std::optional<size_t> max_reply_tokens(const Arguments &arguments) {
    constexpr int64_t kNoLimit = -1;
    const int64_t limit = arguments.integer("predict", kNoLimit, kNoLimit, INT32_MAX);
    if (limit == kNoLimit) {
        return std::nullopt;
    }
    return static_cast<size_t>(limit);
}

Generator::Generator(const Arguments &arguments)
    : arguments_(arguments), sampler_(make_sampler(arguments)),
      model_(arguments.options().model, arguments.options().compute), speculation_(arguments, model_) {}

Tokens Generator::tokenize(const std::string &text) const {
    return model_.tokenizer().tokenize_prompt(text, max_context_size(), advice_for_long_prompt());
}

Tokens Generator::in_stored_tokens(const Tokens &prompt) {
    if (!cache_) {
        return prompt;
    }
    ReportBuffer buffer;
    check(kvseq_retokenize(cache_.get(), kSequenceId, nullptr, prompt.data(), prompt.size(), buffer.out()));
    const Tokens stored = buffer.tokens();
    return stored.size() <= max_context_size() ? stored : prompt;
}

Completion Generator::complete(const Tokens &prompt, const ReplyOptions &reply) {
    kvseq_set_idle(cache_.get(), 0);
    if (prompt.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "the prompt has no tokens");
    }
    reserve(prompt.size(), reply);

    Completion completion;
    const Stopwatch time_to_first_token;
    completion.n_cached = prefill(prompt);
    if (held_.size() == prompt.size()) {
        completion.n_evaluated = count_evaluated_tokens();
        completion.first_token_seconds = time_to_first_token.seconds();
        generate(reply, completion);
    }
    completion.summary = end_request(prompt.size() - std::min(held_.size(), prompt.size()));
    save();
    return completion;
}

void Generator::confirm_stored(const Tokens &prompt, bool pin) {
    if (!cache_) {
        fail(KVSEQ_ERR_MODEL, "nothing was stored");
    }
    check(kvseq_confirm(cache_.get(), prompt.data(), prompt.size(), pin ? 1 : 0));
}

// ---- The context ----

size_t Generator::max_context_size() const {
    return fixed_context_size() != 0 ? fixed_context_size() : model_.trained_context();
}

const char *Generator::advice_for_long_prompt() const {
    return fixed_context_size() != 0 ? "; raise -c" : ", the model's own limit";
}

void Generator::reserve(size_t n_prompt, const ReplyOptions &reply) {
    require_room(n_prompt, max_context_size(), advice_for_long_prompt());
    const size_t n_reply = reply.max_tokens.value_or(kOpenEndedReplyTokens);

    // Half of the room is enough to keep a context, or else a chat would get a new one at every turn.
    const size_t n_needed = std::min(max_context_size(), n_prompt + n_reply / 2);
    if (context_ && n_needed <= n_ctx_) {
        return;
    }
    if (fixed_context_size() != 0) {
        create_context(fixed_context_size());
    } else {
        create_context(std::min(max_context_size(), n_prompt + n_reply));
    }
}

// The new context starts empty. A chat that outgrew the old one is restored from the cache.
void Generator::create_context(size_t n_ctx) {
    cache_.reset();
    held_.clear();
    n_ctx_ = n_ctx;

    llama_context_params params = model_.context_params(n_ctx_);
    params.no_perf = false; // count_evaluated_tokens() reads the counters.
    params.n_outputs_max = 1 + speculation_.max_draft_tokens();
    params.n_outputs_max_per_seq = params.n_outputs_max;
    context_.emplace(model_, params);

    if (!arguments_.has("no-cache")) {
        attach_cache();
    }
    speculation_.create_context(cache_.get(), n_ctx_);
}

void Generator::attach_cache() {
    kvseq_cache *cache = nullptr;
    if (kvseq_attach(&arguments_.options(), context_->get(), &context_->params(), &cache) != KVSEQ_OK) {
        warn("running without the cache: ", kvseq_last_error());
    }
    cache_.reset(cache);
}

// ---- The prompt ----

size_t Generator::prefill(const Tokens &prompt) {
    begin_prompt(prompt);
    libllama().llama_perf_context_reset(context_->get());

    size_t n_evaluated = 0;
    double evaluation_seconds = 0;
    while (held_.size() < prompt.size() && !is_interrupted()) {
        const size_t stop = advance_cache(prompt);
        const Stopwatch batch_time;
        const size_t batch_end = std::min(stop, end_of_prefill_batch(held_.size(), prompt.size()));
        n_evaluated += batch_end - held_.size();
        evaluate(prompt, batch_end, /*logits_from=*/prompt.size() - 1);
        speculation_.catch_up(prompt, batch_end);
        evaluation_seconds += batch_time.seconds();
        save_progress();
    }
    kvseq_note_prefill(cache_.get(), n_evaluated, evaluation_seconds);
    return held_.size() - std::min(n_evaluated, held_.size());
}

void Generator::begin_prompt(const Tokens &prompt) {
    if (!cache_) {
        held_.clear();
        context_->clear();
        return;
    }
    // The last token is evaluated even if it is held, since sampling needs its logits.
    held_.resize(std::min(common_prefix(held_, prompt), prompt.size() - 1));
    check(kvseq_begin(cache_.get(), kSequenceId, nullptr, prompt.data(), prompt.size(), held_.size()));
}

size_t Generator::advance_cache(const Tokens &prompt) {
    if (!cache_) {
        return prompt.size();
    }
    constexpr double kWaitUntilDone = -1;
    kvseq_step step{};
    check(kvseq_advance(cache_.get(), kSequenceId, held_.size(), kWaitUntilDone, &step));
    held_ = prefix_of(prompt, step.n_ready);
    speculation_.note_restored(held_);
    return step.stop;
}

// llama.cpp counts batches of one token in n_eval, and all others in n_p_eval, which it never reports as less than 1.
size_t Generator::count_evaluated_tokens() const {
    const llama_perf_context_data counters = libllama().llama_perf_context(context_->get());
    const int32_t n_in_larger_batches = counters.n_p_eval > 1 ? counters.n_p_eval : 0;
    return counters.n_eval + n_in_larger_batches;
}

// ---- The reply ----

// Every token is sampled from the target model's logits. A draft token only saves time: if the sampled token equals it,
// the logits that follow are already in the batch.
void Generator::generate(const ReplyOptions &reply, Completion &completion) {
    const size_t max_tokens = reply.max_tokens.value_or(SIZE_MAX);
    Tokens tokens = held_;   // the prompt, and the reply so far
    int32_t logits_row = -1; // which logits of the last batch follow `tokens`; -1 for its last

    while (completion.n_generated < max_tokens && tokens.size() <= n_ctx_ && !is_interrupted() && std::cout) {
        const bool is_evaluated = common_prefix(tokens, held_) == tokens.size();
        if (!is_evaluated) {
            const size_t n_left_after_next = max_tokens - completion.n_generated - 1;
            completion.n_drafted += evaluate_with_draft(tokens, std::min(n_left_after_next, n_ctx_ - tokens.size()));
            logits_row = 0;
        } else if (completion.n_generated > 0) {
            ++completion.n_accepted;
            ++logits_row;
        }

        const llama_token token = libllama().llama_sampler_sample(sampler_.get(), context_->get(), logits_row);
        if (libllama().llama_vocab_is_eog(model_.vocabulary(), token)) {
            break;
        }
        const std::string token_text = model_.tokenizer().visible_piece(token);
        if (reply.prints_text) {
            std::cout << token_text << std::flush;
        }
        completion.text += token_text;
        ++completion.n_generated;
        tokens.push_back(token);
    }

    truncate(common_prefix(tokens, held_)); // Draft tokens that were not used must not be saved.
    if (tokens.size() > n_ctx_ && completion.n_generated < max_tokens) {
        note("stopped at the end of the context, ", n_ctx_, " tokens; -c sets it");
    }
}

size_t Generator::evaluate_with_draft(const Tokens &tokens, size_t max_draft_tokens) {
    truncate(tokens.size() - 1); // This removes what is left of the previous draft.
    const Tokens draft_tokens = speculation_.draft(cache_.get(), tokens, max_draft_tokens);
    Tokens extended = tokens;
    extended.insert(extended.end(), draft_tokens.begin(), draft_tokens.end());
    evaluate(extended, extended.size(), /*logits_from=*/0);
    return draft_tokens.size();
}

// ---- The sequence ----

void Generator::evaluate(const Tokens &tokens, size_t n_tokens, size_t logits_from) {
    context_->evaluate(tokens, held_.size(), n_tokens, logits_from);
    held_.insert(held_.end(), tokens.data() + held_.size(), tokens.data() + n_tokens);
}

void Generator::truncate(size_t n_tokens) {
    if (n_tokens < held_.size()) {
        truncate_sequence(*context_, n_tokens);
        held_.resize(n_tokens);
    }
}

void Generator::save_progress() {
    if (cache_ && kvseq_save_progress(cache_.get(), kSequenceId, held_.size()) != KVSEQ_OK) {
        warn("not stored: ", kvseq_last_error());
    }
}

std::string Generator::end_request(size_t n_not_reached) {
    if (!cache_) {
        return "";
    }
    ReportBuffer buffer;
    check(kvseq_end(cache_.get(), kSequenceId, buffer.out()));
    Json record = buffer.parse();
    const size_t n_to_evaluate = record.value("tokens_evaluated", size_t{0});
    record["tokens_evaluated"] = n_to_evaluate - std::min(n_to_evaluate, n_not_reached);

    const std::string text = dump(record);
    ReportBuffer report;
    check(kvseq_log_request(cache_.get(), text.data(), text.size(), report.out()));
    return report.parse().at("line");
}

void Generator::save() {
    speculation_.catch_up(held_, held_.size());
    if (cache_ && kvseq_save(cache_.get(), kSequenceId, held_.data(), held_.size()) != KVSEQ_OK) {
        warn("not stored: ", kvseq_last_error());
    }
}

} // namespace kvseq::cli
