#include "statefile/forward_info.h"

#include "codec/common/values.h"

namespace kvseq {
namespace {

constexpr size_t kMinDriftSamples = 512; // and at least one for each token
constexpr float kMaxDrift = 0.1F;        // as a share of the squared error that coding adds
constexpr uint64_t kMaxTopK = 255;

// The format fixes which values these are: see docs/format.md.
std::vector<float> sample_values(const codec::Geometry &geometry, const state::Kv &kv) {
    std::vector<float> samples(std::max<size_t>(kMinDriftSamples, kv.n_tokens));
    std::vector<float> row;
    for (size_t i = 0; i < samples.size(); ++i) {
        const uint64_t hash = ((i + 1) * 0x9e3779b97f4a7c15U) >> 24;
        const codec::Slice layer = geometry.whole(hash % geometry.layers.size());
        const size_t position = i % kv.n_tokens;
        row.resize(layer.width());
        codec::read_values(kv, layer, position, /*count=*/1, {row.data(), 0});
        samples[i] = row[(hash >> 16) % row.size()];
    }
    return samples;
}

float squared_distance(const std::vector<float> &a, const std::vector<float> &b) {
    float sum = 0;
    for (size_t i = 0; i < a.size(); ++i) {
        // The codec keeps NaN and infinity exactly, and those must count as no distance.
        const bool has_same_bits = load<uint32_t>(&a[i]) == load<uint32_t>(&b[i]);
        if (!has_same_bits) {
            sum += (a[i] - b[i]) * (a[i] - b[i]);
        }
    }
    return sum;
}

} // namespace

void ForwardInfo::take_samples(const codec::Geometry &geometry, const state::Kv &original, const state::Kv &decoded) {
    samples = sample_values(geometry, decoded);
    coding_error = squared_distance(samples, sample_values(geometry, original));
}

bool ForwardInfo::has_drifted(const codec::Geometry &geometry, const state::Kv &decoded) const {
    const std::vector<float> now = sample_values(geometry, decoded);
    if (now.size() != samples.size()) {
        return true;
    }
    const bool is_close = squared_distance(samples, now) <= kMaxDrift * coding_error; // false for NaN
    return !is_close;
}

Bytes ForwardInfo::write() const {
    Writer out;
    out.put(predictor);
    out.varint(top_k);
    out.put(profile_key);
    out.put(draft_weights);
    out.put(coding_error);
    out.raw(samples);
    return std::move(out.bytes);
}

ForwardInfo ForwardInfo::read(View bytes) {
    Reader in(bytes);
    ForwardInfo info;
    info.predictor = static_cast<Predictor>(in.varint(static_cast<uint64_t>(Predictor::topk)));
    info.top_k = in.varint(kMaxTopK);
    info.profile_key = in.get<Digest>();
    info.draft_weights = in.get<Digest>();
    info.coding_error = in.get<float>();
    info.samples = in.array<float>(in.left() / sizeof(float));
    return info;
}

} // namespace kvseq
