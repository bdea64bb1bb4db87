#include "llama/forward.h"

#include "kernels/gemm.h"
#include "llama/probe.h"
#include "model/geometry.h"

#include <cmath>
#include <numeric>

namespace kvseq {
namespace {

constexpr size_t kMostSequences = 256; // llama.cpp's limit

struct Candidate {
    size_t position;
    int32_t token;
    float weight;
};

void require_tokens(const LlamaModel &model, const Tokens &tokens) {
    const int32_t size = libllama().llama_vocab_n_tokens(model.vocabulary());
    if (std::any_of(tokens.begin(), tokens.end(), [&](int32_t token) { return token < 0 || token >= size; })) {
        fail(KVSEQ_ERR_MODEL, model.settings().model.string(), " has another vocabulary, or the state holds media");
    }
}

Computed parsed(Buffer<uint8_t> bytes, bool has_values) {
    std::optional<state::Kv> kv = state::parse(bytes.view(), has_values).kv;
    if (!kv) {
        fail(KVSEQ_ERR_MODEL, "this model's state has no attention cache that kvseq can read");
    }
    add_converter(*kv);
    return {std::move(bytes), *kv};
}

// Prefills, and ranks what could have come at each position but the first.
std::vector<Candidate> propose(const LlamaContext &runner, const Tokens &tokens, size_t top_k, int32_t n_vocabulary) {
    std::vector<Candidate> candidates;
    Tokens ranked(n_vocabulary);
    top_k = std::min(top_k, ranked.size());
    for (size_t first = 0; first < tokens.size(); first += LlamaContext::kBatch) {
        const size_t last = std::min<size_t>(first + LlamaContext::kBatch, tokens.size());
        runner.evaluate(tokens, first, last, top_k ? first : last);
        for (size_t at = first; top_k && at < last && at + 1 < tokens.size(); ++at) {
            const float *logits = libllama().llama_get_logits_ith(runner.get(), static_cast<int32_t>(at - first));
            std::iota(ranked.begin(), ranked.end(), 0);
            std::partial_sort(ranked.data(), ranked.data() + top_k, ranked.data() + ranked.size(),
                              [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
            const auto odds = [&](size_t i) { return std::exp(logits[ranked[i]] - logits[ranked[0]]); };
            float total = 0;
            for (size_t i = 0; i < top_k; ++i) {
                total += odds(i);
            }
            for (size_t i = 0; i < top_k; ++i) {
                candidates.push_back({at + 1, ranked[i], odds(i) / total});
            }
        }
    }
    return candidates;
}

// Adds a share of one position of `from` to that position of `sum`. Both are f16.
void add_row(const state::Kv &sum, const state::Kv &from, size_t position, float share) {
    for (size_t i = 0; i < sum.shape.tensors.size(); ++i) {
        const size_t width = sum.shape.tensors[i].width();
        std::vector<uint16_t> halves(2 * width);
        std::vector<float> values(2 * width);
        sum.read(sum.all_of(i), position, 1, halves.data(), 0);
        from.read(sum.all_of(i), position, 1, halves.data() + width, 0);
        kernels::f16_to_f32(halves.data(), values.data(), 2 * width);
        for (size_t c = 0; c < width; ++c) {
            values[c] += share * values[width + c];
        }
        kernels::f32_to_f16(values.data(), halves.data(), width);
        sum.write(sum.all_of(i), position, 1, halves.data(), 0);
    }
}

} // namespace

Computed prefill(const LlamaModel &model, const Tokens &tokens) {
    require_tokens(model, tokens);
    const LlamaContext runner(model, model.context_params(tokens.size()));
    propose(runner, tokens, 0, 0);
    return parsed(copy_state(runner.get(), 0), model.facts().has_values);
}

Computed expected_kv(const LlamaModel &model, const LlamaModel &proposer, const Tokens &tokens, size_t top_k) {
    require_tokens(model, tokens);
    require_tokens(proposer, tokens);
    llama_context_params params = model.context_params(tokens.size() + kMostSequences);
    params.type_k = params.type_v = GGML_TYPE_F16;
    params.n_seq_max = kMostSequences;
    params.kv_unified = true;
    const LlamaContext runner(model, params);
    const ModelFacts facts = model.facts();
    const StateFormat probe(runner.get(), facts);
    if (probe.rest != CheckpointKind::none) {
        fail(KVSEQ_ERR_MODEL, "the topk predictor needs a model that can rewind");
    }
    const int32_t n_vocabulary =
        std::min(vocabulary_size(runner.get()), libllama().llama_vocab_n_tokens(proposer.vocabulary()));
    std::vector<Candidate> candidates = propose(runner, tokens, &proposer == &model ? top_k : 0, n_vocabulary);
    if (&proposer != &model) {
        candidates =
            propose(LlamaContext(proposer, proposer.context_params(tokens.size())), tokens, top_k, n_vocabulary);
    }

    // As in speculation, each candidate is a sequence of its own that shares the prefix's cells.
    state::Built sum = state::build(probe.layout->for_range(0, tokens, 0, tokens.size()));
    llama_memory_t memory = libllama().llama_get_memory(runner.get());
    for (size_t first = 0; first < candidates.size(); first += kMostSequences - 1) {
        const auto count = static_cast<int32_t>(std::min(kMostSequences - 1, candidates.size() - first));
        Batch batch(runner.get());
        for (int32_t id = 1; id <= count; ++id) {
            const Candidate &candidate = candidates[first + id - 1];
            libllama().llama_memory_seq_cp(memory, 0, id, 0, static_cast<llama_pos>(candidate.position));
            batch.add(id, candidate.token, static_cast<llama_pos>(candidate.position), false);
        }
        batch.evaluate();
        for (int32_t id = 1; id <= count; ++id) {
            const Candidate &candidate = candidates[first + id - 1];
            libllama().llama_memory_seq_rm(memory, id, 0, static_cast<llama_pos>(candidate.position));
            add_row(sum.kv, parsed(copy_state(runner.get(), id), facts.has_values).kv, candidate.position,
                    candidate.weight);
            libllama().llama_memory_seq_rm(memory, id, -1, -1);
        }
    }
    return {std::move(sum.bytes), sum.kv};
}

} // namespace kvseq
