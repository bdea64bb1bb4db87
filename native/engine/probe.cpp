// Fingerprints are stored, so the probe's tokens and the places that it samples cannot change.
#include "engine/probe.h"

#include "base/digest.h"
#include "base/threads.h"
#include "kernels/gemm.h"
#include "model/ggml_types.h"
#include "options/cache_types.h"

#include <cmath>

namespace kvseq {
namespace {

constexpr size_t kMaxProbeToken = 2000; // low ids are ordinary text in most vocabularies
constexpr size_t kFingerprintSamples = 256;
constexpr size_t kSampledPositions = 3; // the last ones

// Spreads 0, 1, 2... over [0, range), by Knuth's multiplicative hash.
size_t scatter(size_t i, size_t range) { return (i * 2654435761U + 977) % range; }

// Three decimals or so are enough, and keep the JSON short. It has no infinity or NaN.
float round_sample(float value) { return std::isfinite(value) ? std::round(value * 1024) / 1024 : 0; }

size_t sampled_position(const state::Kv &kv, size_t i) { return kv.end() - 1 - i % kSampledPositions; }

// Samples the tensors that are f16.
std::vector<float> sample_kv(const state::Kv &kv) {
    std::vector<float> samples;
    for (size_t i = 0; i < kFingerprintSamples; ++i) {
        const size_t tensor = i % kv.shape.tensors.size();
        const state::TensorShape &shape = kv.shape.tensors[tensor];
        if (shape.type != state::kTypeF16 || shape.width() == 0) {
            continue;
        }
        uint16_t half = 0;
        const state::Columns channel{tensor, scatter(i, shape.width()) * sizeof half, sizeof half};
        kv.read(channel, sampled_position(kv, i), /*count=*/1, &half, /*stride=*/sizeof half);
        float value = 0;
        kernels::f16_to_f32(&half, &value, 1);
        samples.push_back(round_sample(value));
    }
    return samples;
}

// Signs serve for values of any scale, as in a recurrent state, and of any precision, as in a quantized cache.
char sign_of(float value) {
    if (!std::isnormal(value)) {
        return '0';
    }
    return value > 0 ? '+' : '-';
}

std::string sample_signs(const state::Kv &kv) {
    std::string signs;
    for (size_t i = 0; i < kFingerprintSamples; ++i) {
        const size_t tensor = i % kv.shape.tensors.size();
        const state::TensorShape &shape = kv.shape.tensors[tensor];
        if (!is_cache_type(shape.type) || values_per_row(shape) == 0) {
            continue;
        }
        Bytes row(shape.row_bytes);
        kv.read(kv.all_of(tensor), sampled_position(kv, i), /*count=*/1, row.data(), row.size());
        std::vector<float> values(values_per_row(shape));
        converter().to_floats(shape.type, row.data(), values.data(), values.size());
        signs += sign_of(values[scatter(i, values.size())]);
    }
    return signs;
}

// Recurrent state is f32, and the small integers among it read as no normal number.
std::string sample_signs(View opaque) {
    const size_t n_values = opaque.size / sizeof(float);
    std::string signs;
    for (size_t i = 0; i < std::min(kFingerprintSamples, n_values); ++i) {
        signs += sign_of(load<float>(opaque.data + sizeof(float) * scatter(i, n_values)));
    }
    return signs;
}

bool is_all_f16(const state::Shape &shape) {
    const auto is_f16 = [](const state::TensorShape &tensor) { return tensor.type == state::kTypeF16; };
    return std::all_of(shape.tensors.begin(), shape.tensors.end(), is_f16);
}

state::Layout without_tokens(const state::Layout &layout) { return layout.for_range(0, {}, 0, 0); }

} // namespace

Tokens probe_tokens(size_t vocabulary_size) {
    Tokens tokens;
    for (int32_t position = 0; position < kProbeTokens; ++position) {
        tokens.push_back(static_cast<int32_t>(scatter(position, std::min(vocabulary_size, kMaxProbeToken))));
    }
    return tokens;
}

StateFormat format_of_known_layout(const state::Parsed &whole, const state::Parsed &window) {
    StateFormat format;
    Json &fingerprint = format.fingerprint;
    format.attention = without_tokens(whole.layout);
    format.checkpoint_kind = whole.layout.trailer.empty() ? CheckpointKind::none : CheckpointKind::partial;
    Writer shapes;
    whole.layout.shape.write(shapes);
    fingerprint["cache"] = sample_kv(*whole.kv);
    if (!is_all_f16(whole.layout.shape)) {
        fingerprint["signs"]["attention"] = sample_signs(*whole.kv);
    }

    if (window.kv) {
        format.window = without_tokens(window.layout);
        window.layout.shape.write(shapes);
        fingerprint["signs"]["window"] = sample_signs(*window.kv);
    }

    const Bytes &opaque = window.kv ? window.layout.trailer : whole.layout.trailer;
    shapes.varint(opaque.size());
    if (!opaque.empty()) {
        fingerprint["signs"]["opaque"] = sample_signs(opaque);
    }
    fingerprint["shape"] = digest(shapes.bytes).hex();
    return format;
}

StateFormat format_of_opaque_state(View state, const state::Parsed &parsed) {
    StateFormat format;
    format.fingerprint["shape"] = join(state.size, " bytes, ", parsed.layout.v_element_bytes);
    format.fingerprint["cache"] = Json::array();
    format.fingerprint["signs"]["opaque"] = sample_signs(state::body_of(state));
    return format;
}

std::vector<float> sample_logits(const float *logits, size_t n_logits) {
    std::vector<float> samples;
    for (size_t i = 0; i < kFingerprintSamples; ++i) {
        samples.push_back(round_sample(logits[scatter(i, n_logits)]));
    }
    return samples;
}

} // namespace kvseq
