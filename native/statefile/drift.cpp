#include "statefile/drift.h"

#include "codec/common/values.h"

namespace kvseq {
namespace {

constexpr size_t kLeastSamples = 512; // and one for each token
constexpr float kMostDrift = 0.1F;    // of the squared error that coding adds

std::vector<float> samples_of(const codec::Geometry &geometry, const state::Kv &kv) {
    std::vector<float> samples(std::max<size_t>(kLeastSamples, kv.n_tokens)), row;
    for (size_t i = 0; i < samples.size(); ++i) {
        const uint64_t scattered = (i + 1) * 0x9e3779b97f4a7c15U >> 24;
        const codec::Slice slice = geometry.whole(scattered % geometry.layers.size());
        row.resize(slice.width());
        codec::read_values(kv, slice, i % kv.n_tokens, 1, {row.data(), 0});
        samples[i] = row[(scattered >> 16) % row.size()];
    }
    return samples;
}

float squared_distance(const std::vector<float> &a, const std::vector<float> &b) {
    float sum = 0;
    for (size_t i = 0; i < a.size(); ++i) {
        const float difference = a[i] - b[i];
        sum += load<uint32_t>(&a[i]) == load<uint32_t>(&b[i]) ? 0 : difference * difference; // NaN is kept as it is
    }
    return sum;
}

} // namespace

void Forward::take_samples(const codec::Geometry &geometry, const state::Kv &original, const state::Kv &decoded) {
    samples = samples_of(geometry, decoded);
    usual_error = squared_distance(samples, samples_of(geometry, original));
}

bool Forward::has_drifted(const codec::Geometry &geometry, const state::Kv &decoded) const {
    const std::vector<float> now = samples_of(geometry, decoded);
    return now.size() != samples.size() || !(squared_distance(samples, now) <= kMostDrift * usual_error);
}

Bytes Forward::write() const {
    Writer out;
    out.put(predictor);
    out.varint(top_k);
    out.put(key);
    out.put(draft);
    out.put(usual_error);
    out.raw(samples);
    return std::move(out.bytes);
}

Forward Forward::read(View bytes) {
    Reader in(bytes);
    Forward forward;
    forward.predictor = static_cast<Predictor>(in.varint(static_cast<uint64_t>(Predictor::topk)));
    forward.top_k = in.varint(255);
    forward.key = in.get<Digest>();
    forward.draft = in.get<Digest>();
    forward.usual_error = in.get<float>();
    forward.samples = in.array<float>(in.left() / sizeof(float));
    return forward;
}

} // namespace kvseq
