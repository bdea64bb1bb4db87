// The speed of the codec's stages, on one thread: the rANS decoder and the matrix kernels.
#include "base/cpu.h"
#include "bench.h"
#include "codec/common/payload.h"
#include "codec/container.h"
#include "codec/lossy/section.h"
#include "entropy/tables.h"
#include "kernels/gemm.h"
#include "kernels/gemm_i7.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>

namespace kvseq::bench {
namespace {

using ResidualStreams = std::vector<entropy::ResidualStream>;

// Returns the rANS streams of a lossy .kvsq file. They point into `file`.
ResidualStreams residual_streams_of(View file) {
    ResidualStreams streams;
    const codec::Container container = codec::Container::read(file);
    for (const codec::ChunkView &chunk : container.chunks) {
        const codec::Payload payload = codec::Payload::read(chunk.payload);
        for (const View section_bytes : payload.sections) {
            const codec::lossy::Section section =
                codec::lossy::Section::read(section_bytes, payload.method, chunk.count);
            entropy::ResidualStream stream(section.residuals, {chunk.count, section.width});
            if (stream.n_coded_groups > 0) {
                streams.push_back(std::move(stream));
            }
        }
    }
    return streams;
}

size_t symbol_count(const entropy::ResidualStream &stream) { return stream.contexts.size() * rans::kGroupSize; }

using Histogram = std::array<double, rans::kAlphabetSize>;

double entropy_bits(const Histogram &histogram) {
    const double total = std::accumulate(histogram.begin(), histogram.end(), 0.0);
    double bits = 0;
    for (const double count : histogram) {
        if (count > 0) {
            bits += count * std::log2(total / count);
        }
    }
    return bits;
}

// Compares the streams' size with the entropy of their symbols' own counts in each context. The raw bits that
// follow the symbols count in full on both sides.
double percent_over_entropy(const ResidualStreams &streams) {
    std::map<uint8_t, Histogram> histogram_of_context;
    double coded_bits = 0;
    double ideal_bits = 0;
    for (const entropy::ResidualStream &stream : streams) {
        std::vector<int16_t> symbols(symbol_count(stream));
        const size_t raw_bytes = rans::decode(stream.model(), stream.stream, symbols.data()).size();
        coded_bits += 8 * static_cast<double>(stream.stream.size);
        ideal_bits += 8 * static_cast<double>(raw_bytes);
        for (size_t i = 0; i < symbols.size(); ++i) {
            const uint8_t context = stream.contexts[i / rans::kGroupSize];
            ++histogram_of_context[context][symbols[i]];
        }
    }
    for (const auto &[context, histogram] : histogram_of_context) {
        ideal_bits += entropy_bits(histogram);
    }
    return 100 * (coded_bits / ideal_bits - 1);
}

double million_symbols_per_second(const ResidualStreams &streams, Isa isa) {
    constexpr int kRuns = 15;
    size_t n_symbols = 0;
    size_t n_longest = 0;
    for (const entropy::ResidualStream &stream : streams) {
        n_symbols += symbol_count(stream);
        n_longest = std::max(n_longest, symbol_count(stream));
    }
    std::vector<int16_t> symbols(n_longest);
    use_isa(isa);
    const double seconds = best_seconds(kRuns, [&] {
        for (const entropy::ResidualStream &stream : streams) {
            rans::decode(stream.model(), stream.stream, symbols.data());
        }
    });
    return static_cast<double>(n_symbols) / 1e6 / seconds;
}

// Each product multiplies a tile of tokens by a square matrix. codec/stages.py times ggml at the same size.
constexpr size_t kProductRows = codec::lossy::kTileTokens;
constexpr size_t kProductChannels = 512;

template <class Multiply> Json product_row(const char *name, const Multiply &multiply) {
    constexpr int kRuns = 200;
    constexpr double kMacs = kProductRows * kProductChannels * kProductChannels;
    return {{"kernel", name}, {"rate", kMacs / 1e9 / best_seconds(kRuns, multiply)}, {"unit", "GMAC/s"}};
}

Json memcpy_row() {
    constexpr int kRuns = 9;
    constexpr size_t kBytes = 48 << 20; // This is about SmolLM2-135M's state for 2,048 tokens.
    const Buffer<uint8_t> source(kBytes);
    const Buffer<uint8_t> target(kBytes);
    std::fill_n(source.data(), kBytes, 1);
    const double seconds = best_seconds(kRuns, [&] { std::memcpy(target.data(), source.data(), kBytes); });
    return {{"kernel", "memcpy"}, {"rate", kBytes / 1e9 / seconds}, {"unit", "GB/s"}};
}

} // namespace

Json entropy(const Path &packed) {
    const Buffer<uint8_t> file = InputFile(packed).read_all();
    const ResidualStreams streams = residual_streams_of(file.view());
    const double scalar_rate = million_symbols_per_second(streams, Isa::scalar);
    const double simd_rate = million_symbols_per_second(streams, best_isa());
    const Json row = {{"scalar Msymbols/s", scalar_rate},
                      {"SIMD Msymbols/s", simd_rate},
                      {"ratio", simd_rate / scalar_rate},
                      {"% over entropy", percent_over_entropy(streams)}};
    return Json::array({row});
}

Json kernels() {
    constexpr size_t kSize = kProductChannels;
    constexpr uint8_t kOneAsI7 = 65; // A 7-bit value is stored with an offset of 64.
    const std::vector<int8_t> weights(kSize * kSize, 1);
    const std::vector<uint8_t> inputs_i7(kProductRows * kSize, kOneAsI7);
    const std::vector<int16_t> inputs_i16(kProductRows * kSize, 1);
    const std::vector<float> ones(kSize * kSize, 1); // These serve as every scale, and as both float matrices.
    std::vector<float> outputs(kProductRows * kSize);

    kernels::ProductI7 product_i7;
    product_i7.in = {inputs_i7.data(), kSize};
    product_i7.units = ones.data();
    product_i7.rows = kProductRows;
    product_i7.weights = {weights.data(), kSize, kSize};
    product_i7.scales = ones.data();
    product_i7.out = {outputs.data(), kSize};
    const auto multiply_i7 = [&] { kernels::multiply(product_i7); };
    kernels::Product product;
    product.in = {inputs_i16.data(), kSize};
    product.units = ones.data();
    product.rows = kProductRows;
    product.depth = kSize;
    product.weights = {weights.data(), kSize, kSize};
    product.out = {outputs.data(), kSize};
    const auto multiply_i16 = [&] { kernels::multiply(product); };
    const auto multiply_floats = [&] {
        kernels::multiply_floats({ones.data(), kSize}, /*transposed=*/false, {ones.data(), kSize},
                                 {outputs.data(), kSize}, kProductRows, kSize, kSize);
    };

    Json rows = Json::array();
    rows.push_back(product_row("7-bit by 7-bit product", multiply_i7));
    rows.push_back(product_row("16-bit by 8-bit product", multiply_i16));
    rows.push_back(product_row("float product", multiply_floats));
    rows.push_back(memcpy_row());
    return rows;
}

} // namespace kvseq::bench
