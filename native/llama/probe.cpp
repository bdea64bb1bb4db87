#include "llama/probe.h"

#include "base/digest.h"
#include "base/threads.h"
#include "kernels/gemm.h"

#include <cmath>

namespace kvseq {
namespace {

constexpr int32_t kTokens = 6;
constexpr size_t kSamples = 256;
// Relative. It must pass flash attention on against off, which rounds differently throughout.
constexpr double kTolerance = 0.08;

size_t scattered(size_t i, size_t range) { return (i * 2654435761U + 977) % range; }

float rounded(float value) { return std::isfinite(value) ? std::round(value * 1024) / 1024 : 0; }

std::vector<float> sample_logits(const float *logits, size_t n_vocabulary) {
    std::vector<float> samples;
    for (size_t i = 0; logits && i < kSamples; ++i) {
        samples.push_back(rounded(logits[scattered(i, n_vocabulary)]));
    }
    return samples;
}

std::vector<float> sample_cache(const state::Kv &kv) {
    std::vector<float> samples;
    for (size_t i = 0; i < kSamples; ++i) {
        const size_t tensor = i % kv.shape.tensors.size();
        if (kv.shape.tensors[tensor].type != state::kTypeF16 || kv.shape.tensors[tensor].width() == 0) {
            continue;
        }
        const size_t channel = scattered(i, kv.shape.tensors[tensor].width());
        uint16_t half = 0;
        float value = 0;
        kv.read({tensor, 2 * channel, 2}, kv.n_tokens - 1 - i % 3, 1, &half, 2);
        kernels::f16_to_f32(&half, &value, 1);
        samples.push_back(rounded(value));
    }
    return samples;
}

bool close_to(const Json &a, const Json &b) {
    if (!b.is_array() || a.size() != b.size()) {
        return false;
    }
    double error = 0, size = 0;
    for (size_t i = 0; i < a.size(); ++i) {
        error += std::pow(a[i].get<double>() - b[i].get<double>(), 2);
        size += std::pow(a[i].get<double>(), 2);
    }
    return error <= kTolerance * kTolerance * size;
}

} // namespace

StateFormat::StateFormat(llama_context *context, const ModelFacts &facts, int32_t sequence, bool reads_target) {
    const llama_model *model = libllama().llama_get_model(context);
    llama_memory_t memory = libllama().llama_get_memory(context);
    if (!memory || (libllama().llama_model_has_encoder(model) && !reads_target)) {
        fail(KVSEQ_ERR_MODEL, "this model keeps no state that is a function of its prompt");
    }
    const int32_t n_vocabulary = vocabulary_size(context);
    const auto most = static_cast<int32_t>(libllama().llama_n_batch(context));
    libllama().llama_memory_seq_rm(memory, sequence, -1, -1);
    is_empty = copy_state(context, sequence).size() == state::kBufferHeadBytes;
    if (is_empty) {
        return;
    }
    const Stopwatch evaluating;
    for (int32_t first = 0; first < kTokens; first += most) {
        Batch batch(context);
        for (int32_t i = first; i < std::min(kTokens, first + most); ++i) {
            batch.add(sequence, static_cast<int32_t>(scattered(i, std::min(n_vocabulary, 2000))), i, i + 1 == kTokens);
            if (reads_target) {
                batch.add_blank_state();
            }
        }
        batch.evaluate();
    }
    seconds_per_token = evaluating.seconds() / kTokens;
    fingerprint["logits"] =
        sample_logits(reads_target ? nullptr : libllama().llama_get_logits_ith(context, -1), n_vocabulary);
    const Buffer<uint8_t> bytes = copy_state(context, sequence);
    const Buffer<uint8_t> partial = copy_state(context, sequence, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY);
    const Buffer<uint8_t> range =
        libllama().llama_state_seq_get_range ? copy_range(context, sequence, 0, kTokens) : Buffer<uint8_t>();
    libllama().llama_memory_seq_rm(memory, sequence, -1, -1);
    libllama().llama_perf_context_reset(context);

    // Layouts are untagged, so one counts as known only if its parts add up to the state, byte for byte.
    if (bytes.size() < state::kBufferHeadBytes ||
        View(bytes.data(), state::kBufferHeadBytes).copy() != state::Head::sequence_buffer(sequence).bridge) {
        fail(KVSEQ_ERR_LLAMA, "this llama.cpp saves its state in a format that kvseq was not built for");
    }
    const state::Parsed parsed = state::parse(bytes.view(), facts.has_values);
    const Bytes &trailer = parsed.layout.trailer;
    const bool forgets = libllama().llama_model_is_recurrent(model) || libllama().llama_model_is_hybrid(model) ||
                         libllama().llama_model_n_swa(model) != 0;
    fingerprint["cache"] = Json::array();
    if (!parsed.kv || parsed.kv->n_tokens != kTokens || trailer != state::body_of(partial.view()).copy() ||
        (forgets && trailer.empty() && !reads_target)) {
        // Such a checkpoint only fits a context that lays its state out the same way.
        fingerprint["shape"] = join(bytes.size(), " bytes, ", parsed.layout.v_element);
        return;
    }
    layout = parsed.layout.for_range(0, {}, 0, 0);
    rest = trailer.empty() ? CheckpointKind::none : CheckpointKind::partial;
    is_ranged = range.view().copy() == View(bytes.data(), bytes.size() - trailer.size()).copy();
    Writer shape;
    layout->shape.write(shape);
    const bool has_window = rest == CheckpointKind::partial && libllama().llama_model_n_swa(model) != 0;
    if (const state::Parsed recent = has_window ? state::parse(partial.view(), facts.has_values) : state::Parsed();
        recent.kv) {
        window = recent.layout.for_range(0, {}, 0, 0);
        window->shape.write(shape);
        shape.varint(recent.layout.trailer.size());
    } else {
        shape.varint(trailer.size());
    }
    fingerprint["shape"] = digest(shape.bytes).hex();
    fingerprint["cache"] = reads_target ? std::vector<float>() : sample_cache(*parsed.kv);
}

bool StateFormat::resembles(const Json &other) const {
    return other.value("shape", "") == fingerprint["shape"] &&
           close_to(fingerprint["logits"], other.value("logits", Json())) &&
           close_to(fingerprint["cache"], other.value("cache", Json()));
}

} // namespace kvseq
