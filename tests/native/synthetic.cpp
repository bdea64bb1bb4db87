#include "synthetic.h"

#include "codec/sequence.h"

#include <cmath>

namespace kvseq::test {
namespace {

using codec::Weights;

constexpr uint32_t kVocabulary = 60;

// Maps that predict nothing useful, but exercise every part of the format.
std::shared_ptr<codec::Profile> make_profile(codec::Geometry geometry, const codec::Design &design) {
    const size_t size = geometry.layers[0].head_k;
    Random random(7);
    auto profile = std::make_shared<codec::Profile>();
    geometry.n_slices = design.n_slices;
    for (codec::Heads &layer : geometry.layers) {
        layer.pairing = codec::Pairing::adjacent;
    }
    profile->id = digest(std::string("synthetic"));
    profile->geometry = geometry;
    profile->n_exact = 1;
    for (size_t s = 0, handed = 0; s < geometry.n_stages(); ++s) {
        const codec::Slice slice = geometry.slice(s);
        const size_t width = slice.width(), outputs = s ? width + design.memory : 0;
        std::vector<int8_t> basis(width * size), mix(outputs * handed), axes(width * width), taps;
        for (size_t i = 0; i < width; ++i) {
            int8_t *head = &basis[i / size * size * size];
            for (size_t j = 0; j <= i % size; ++j) {
                head[Weights::place(size, i % size, j)] = static_cast<int8_t>(j == i % size ? 100 : 5 * noise(random));
            }
            axes[Weights::place(width, i, (i * 7 + 3) % width)] = static_cast<int8_t>(i % 2 ? 125 : -125);
        }
        std::generate(mix.begin(), mix.end(), [&] { return static_cast<int8_t>(15 * noise(random)); });
        for (size_t kind = 0; kind < codec::kMatchKinds; ++kind) {
            for (const int tap : {8, kind ? 8 : 56, 16, 32}) {
                taps.insert(taps.end(), width, static_cast<int8_t>(kind || tap == 8 || tap == 56 ? tap : 0));
            }
        }
        const auto all = [&](size_t count, float value) { return profile->keep(std::vector<float>(count, value)); };
        profile->stages.push_back({{all(width, 0.25F), profile->keep(basis), all(width, 0.01F), profile->keep(mix),
                                    all(outputs, handed > 128 ? 0.0004F : 0.004F), profile->keep(axes),
                                    all(width, 0.008F), profile->keep(taps)}});
        handed = std::max(width, outputs);
    }
    profile->check();
    return profile;
}

} // namespace

Synthetic::Synthetic(uint32_t n_tokens, bool transposed, uint32_t n_layers, uint32_t n_heads, uint32_t head)
    : geometry{std::vector(n_layers, codec::Heads{n_heads, head, head}),
               1,
               {1, 0.3F, 0.1F, 0.03F, 0.01F, 1e-3F, 1e-4F, 1e-5F}} {
    Random random(n_layers);
    const size_t width = size_t{n_heads} * head;
    std::vector<float> by_token((kVocabulary + 1) * 2 * n_layers * width);
    std::generate(by_token.begin(), by_token.end(), [&] { return noise(random); });

    Writer lead;
    lead.put(std::array<uint32_t, 3>{0x67677371, 4, n_tokens});
    layout.head = {state::Form::sequence_file, lead.bytes, {}, Tokens(n_tokens)};
    for (size_t t = 0; t < n_tokens; ++t) { // with phrases that recur
        layout.head.tokens[t] =
            t > 40 && t % 32 < 12 ? layout.head.tokens[t - 37] : static_cast<int32_t>(random() % kVocabulary);
    }
    layout.shape.tensors.assign(size_t{2} * n_layers, {state::kTypeF16, static_cast<uint32_t>(2 * width)});
    layout.n_tokens = n_tokens;
    layout.v_element = transposed ? 2 : 0;
    built = state::build(layout);

    std::vector<float> row(width);
    std::vector<uint16_t> halves(width);
    for (size_t t = 0; t < n_tokens; ++t) {
        for (size_t tensor = 0; tensor < layout.shape.tensors.size(); ++tensor) {
            const float *means = &by_token[tensor * (kVocabulary + 1) * width];
            for (size_t c = 0; c < width; ++c) {
                row[c] = means[c] + 0.5F * means[(tokens()[t] + 1) * width + c] + 0.3F * noise(random);
            }
            for (size_t c = 0; tensor < n_layers && c < width; c += 2) {
                const double angle = static_cast<double>(t) * (c % head < 16 ? geometry.frequencies[c % head / 2] : 0),
                             a = row[c], b = row[c + 1];
                row[c] = static_cast<float>(a * std::cos(angle) - b * std::sin(angle));
                row[c + 1] = static_cast<float>(a * std::sin(angle) + b * std::cos(angle));
            }
            codec::floats_to_halves(row.data(), halves.data(), width);
            built.kv.write(built.kv.all_of(tensor), t, 1, halves.data(), 0);
        }
    }
}

codec::Recipe Synthetic::recipe(Level level, bool calibrated, const codec::Design &design) const {
    return {level, calibrated ? make_profile(geometry, design) : nullptr, level == Level::high ? 0.15F : 0.3F,
            geometry};
}

Bytes Synthetic::with_window(uint32_t size) const {
    const state::Built window = state::build(layout.for_range(0, {}, layout.n_tokens - size, layout.n_tokens));
    window.kv.copy_from(built.kv, window.kv.begin, window.kv.end());
    Writer out;
    out.raw(built.bytes.view());
    out.raw(state::body_of(window.bytes.view()));
    return std::move(out.bytes);
}

state::Built Synthetic::decode(const std::vector<codec::Piece> &pieces, const codec::Recipe &recipe,
                               int n_threads) const {
    Pool pool(n_threads);
    state::Built out = state::build(layout);
    codec::decode(pieces, tokens(), out.kv, [&](const Digest &) { return recipe.profile; }, pool);
    return out;
}

double distance(const state::Kv &a, const state::Kv &b, size_t first, size_t last) {
    const size_t width = a.shape.tensors[0].width();
    std::vector<uint16_t> halves(2 * width);
    std::vector<float> values(2 * width);
    double sum = 0;
    for (size_t tensor = 0; tensor < a.shape.tensors.size(); ++tensor) {
        for (size_t t = first; t < last; ++t) {
            a.read(a.all_of(tensor), t, 1, halves.data(), 0);
            b.read(b.all_of(tensor), t, 1, &halves[width], 0);
            codec::halves_to_floats(halves.data(), values.data(), values.size());
            for (size_t c = 0; c < width; ++c) {
                sum += halves[c] == halves[width + c] ? 0 : std::pow(values[c] - values[width + c], 2);
            }
        }
    }
    return std::sqrt(sum / static_cast<double>((last - first) * width * a.shape.tensors.size()));
}

std::vector<codec::Piece> pieces_of(const std::vector<codec::Coded> &chunks) {
    std::vector<codec::Piece> pieces(chunks.size());
    std::transform(chunks.begin(), chunks.end(), pieces.begin(),
                   [](const codec::Coded &chunk) { return chunk.piece(); });
    return pieces;
}

} // namespace kvseq::test
