#include "llama/forward.h"

#include "kernels/gemm.h"
#include "llama/probe.h"
#include "model/ggml_types.h"

#include <cmath>
#include <numeric>

namespace kvseq {
namespace {

constexpr size_t kMaxSequences = 256; // llama.cpp's limit

// A token that could have come at a position.
struct Candidate {
    llama_pos position;
    int32_t token;
    float probability; // among that position's candidates
};

void require_in_vocabulary(const LlamaModel &model, const Tokens &tokens) {
    const int32_t size = libllama().llama_vocab_n_tokens(model.vocabulary());
    if (std::any_of(tokens.begin(), tokens.end(), [&](int32_t token) { return token < 0 || token >= size; })) {
        fail(KVSEQ_ERR_MODEL, model.options().path.string(), " has another vocabulary, or the state holds media");
    }
}

state::Built copy_attention(const LlamaContext &context, SeqId sequence, const ModelFacts &facts) {
    Buffer<uint8_t> bytes = copy_state(context.get(), sequence);
    std::optional<state::Kv> kv = state::parse(bytes.view(), facts.has_values).kv;
    if (!kv) {
        fail(KVSEQ_ERR_MODEL, "this model's state has no attention cache that kvseq can read");
    }
    add_converter(*kv);
    return {std::move(bytes), *kv};
}

void prefill_without_logits(const LlamaContext &context, const Tokens &tokens) {
    for (size_t first = 0; first < tokens.size(); first += LlamaContext::kBatch) {
        const size_t last = std::min<size_t>(first + LlamaContext::kBatch, tokens.size());
        context.evaluate(tokens, first, last, /*logits_from=*/last);
    }
}

void add_top_candidates(const float *logits, size_t n_logits, size_t top_k, llama_pos position,
                        std::vector<Candidate> &candidates) {
    Tokens ranked(n_logits);
    std::iota(ranked.begin(), ranked.end(), 0);
    const size_t n_kept = std::min(top_k, n_logits);
    std::partial_sort(ranked.data(), ranked.data() + n_kept, ranked.data() + n_logits,
                      [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
    ranked.resize(n_kept);

    const auto odds = [&](int32_t token) { return std::exp(logits[token] - logits[ranked.front()]); };
    float total = 0;
    for (const int32_t token : ranked) {
        total += odds(token);
    }
    for (const int32_t token : ranked) {
        candidates.push_back({position, token, odds(token) / total});
    }
}

// Prefills, and returns the candidates for each position but the first, from among the first `n_logits` tokens.
std::vector<Candidate> prefill_and_rank(const LlamaContext &context, const Tokens &tokens, size_t top_k,
                                        size_t n_logits) {
    std::vector<Candidate> candidates;
    for (size_t first = 0; first < tokens.size(); first += LlamaContext::kBatch) {
        const size_t last = std::min<size_t>(first + LlamaContext::kBatch, tokens.size());
        context.evaluate(tokens, first, last, /*logits_from=*/first);
        for (size_t position = first; position < std::min(last, tokens.size() - 1); ++position) {
            const float *logits =
                libllama().llama_get_logits_ith(context.get(), static_cast<int32_t>(position - first));
            add_top_candidates(logits, n_logits, top_k, static_cast<llama_pos>(position + 1), candidates);
        }
    }
    return candidates;
}

std::vector<float> read_f16_row(const state::Kv &kv, size_t tensor, size_t position) {
    std::vector<uint16_t> row(kv.shape.tensors[tensor].width());
    kv.read(kv.all_of(tensor), position, /*count=*/1, row.data(), /*stride=*/0);
    std::vector<float> values(row.size());
    kernels::f16_to_f32(row.data(), values.data(), row.size());
    return values;
}

// sum[position] += weight * addend[position], in every tensor. Both are f16.
void add_weighted(const state::Kv &sum, const state::Kv &addend, size_t position, float weight) {
    for (size_t tensor = 0; tensor < sum.shape.tensors.size(); ++tensor) {
        std::vector<float> values = read_f16_row(sum, tensor, position);
        const std::vector<float> added = read_f16_row(addend, tensor, position);
        for (size_t i = 0; i < values.size(); ++i) {
            values[i] += weight * added[i];
        }
        std::vector<uint16_t> row(values.size());
        kernels::f32_to_f16(values.data(), row.data(), row.size());
        sum.write(sum.all_of(tensor), position, /*count=*/1, row.data(), /*stride=*/0);
    }
}

// As in speculation, each candidate is evaluated in a sequence of its own, which shares sequence 0's prefix.
void add_candidates_kv(const LlamaContext &context, const ModelFacts &facts, const Candidate *candidates, size_t count,
                       const state::Kv &sum) {
    const LlamaApi &llama = libllama();
    llama_memory_t memory = llama.llama_get_memory(context.get());
    Batch batch(context.get());
    for (size_t i = 0; i < count; ++i) {
        const auto sequence = static_cast<SeqId>(i + 1);
        llama.llama_memory_seq_cp(memory, 0, sequence, 0, candidates[i].position);
        batch.add(sequence, candidates[i].token, candidates[i].position, /*wants_logits=*/false);
    }
    batch.evaluate();
    for (size_t i = 0; i < count; ++i) {
        const auto sequence = static_cast<SeqId>(i + 1);
        llama.llama_memory_seq_rm(memory, sequence, 0, candidates[i].position); // so that only its own cell is copied
        add_weighted(sum, copy_attention(context, sequence, facts).kv, candidates[i].position,
                     candidates[i].probability);
        clear_sequence(context.get(), sequence);
    }
}

} // namespace

state::Built compute_kv(const LlamaModel &model, const Tokens &tokens) {
    require_in_vocabulary(model, tokens);
    const LlamaContext context(model, model.context_params(tokens.size()));
    prefill_without_logits(context, tokens);
    return copy_attention(context, /*sequence=*/0, model.facts());
}

state::Built compute_expected_kv(const LlamaModel &model, const LlamaModel &proposer, const Tokens &tokens,
                                 size_t top_k) {
    require_in_vocabulary(model, tokens);
    require_in_vocabulary(proposer, tokens);
    llama_context_params params = model.context_params(tokens.size() + kMaxSequences);
    params.type_k = GGML_TYPE_F16;
    params.type_v = GGML_TYPE_F16;
    params.n_seq_max = kMaxSequences;
    params.kv_unified = true;
    const LlamaContext context(model, params);
    const StateFormat format = probe_context(context.get(), model.facts()).format;
    if (format.needs_checkpoints()) {
        fail(KVSEQ_ERR_MODEL, "the topk predictor needs a model that can rewind");
    }

    const size_t n_common_tokens =
        std::min(vocabulary_size(context.get()), libllama().llama_vocab_n_tokens(proposer.vocabulary()));
    std::vector<Candidate> candidates;
    if (&proposer == &model) {
        candidates = prefill_and_rank(context, tokens, top_k, n_common_tokens);
    } else {
        prefill_without_logits(context, tokens);
        const LlamaContext proposing(proposer, proposer.context_params(tokens.size()));
        candidates = prefill_and_rank(proposing, tokens, top_k, n_common_tokens);
    }

    state::Built sum = state::build(format.attention->for_range(0, tokens, 0, tokens.size()));
    constexpr size_t kCandidatesPerBatch = kMaxSequences - 1;
    for (size_t first = 0; first < candidates.size(); first += kCandidatesPerBatch) {
        const size_t count = std::min(kCandidatesPerBatch, candidates.size() - first);
        add_candidates_kv(context, model.facts(), &candidates[first], count, sum.kv);
    }
    return sum;
}

} // namespace kvseq
