#include "base/cpu.h"
#include "bench.h"
#include "codec/common/payload.h"
#include "codec/container.h"
#include "codec/lossy_v1/section.h"
#include "entropy/tables.h"

#include <cmath>
#include <numeric>

namespace kvseq::bench {
namespace {

using Counts = std::map<uint8_t, std::array<double, rans::kSymbols>>; // by scale class

double entropy_of(const Counts &counts) {
    double bits = 0;
    for (const auto &[context, row] : counts) {
        const double total = std::accumulate(row.begin(), row.end(), 0.0);
        for (const double count : row) {
            bits += count > 0 ? count * std::log2(total / count) : 0;
        }
    }
    return bits;
}

} // namespace

Json entropy(const Path &packed) {
    const Buffer<uint8_t> file = InputFile(packed).read_all();
    std::vector<entropy::ResidualStream> streams;
    size_t largest = 0;
    for (const codec::ChunkView &piece : codec::Container::read(file.view()).chunks) {
        for (const View coded : codec::Payload::read(piece.payload).sections) {
            const codec::Section section = codec::Section::read(coded, piece.count);
            if (entropy::ResidualStream stream(section.residuals, {piece.count, section.width}); stream.n_live) {
                largest = std::max(largest, stream.contexts.size() * rans::kGroup);
                streams.push_back(std::move(stream));
            }
        }
    }

    // The entropy is that of the symbols' own counts in each class. Raw bits count in full on both sides.
    std::vector<int16_t> symbols(largest);
    Counts counts;
    double n_symbols = 0, raw_bits = 0, coded_bits = 0;
    for (const entropy::ResidualStream &stream : streams) {
        raw_bits += 8.0 * static_cast<double>(rans::decode(stream.model(), stream.stream, symbols.data()).size());
        coded_bits += 8.0 * static_cast<double>(stream.stream.size);
        for (size_t i = 0; i < stream.contexts.size() * rans::kGroup; ++i, ++n_symbols) {
            ++counts[stream.contexts[i / rans::kGroup]][symbols[i]];
        }
    }

    const auto rate = [&](Isa isa) {
        use_isa(isa);
        return n_symbols / 1e6 / best_seconds(15, [&] {
                   for (const entropy::ResidualStream &stream : streams) {
                       rans::decode(stream.model(), stream.stream, symbols.data());
                   }
               });
    };
    const double scalar = rate(Isa::scalar), vector = rate(best_isa());
    return {{{"scalar Msymbols/s", scalar},
             {"SIMD Msymbols/s", vector},
             {"ratio", vector / scalar},
             {"% over entropy", 100 * (coded_bits / (entropy_of(counts) + raw_bits) - 1)}}};
}

Json kernels() {
    constexpr size_t kRows = codec::kTileTokens, kSize = 512, kRepeats = 200, kCopyBytes = 48 << 20;
    const std::vector<int8_t> weights(kSize * kSize, 1);
    const std::vector<int16_t> fixed(kRows * kSize, 1);
    const Bytes coarse(kRows * kSize, 65);
    const std::vector<float> ones(kSize * kSize, 1);
    std::vector<float> out(kRows * kSize);
    const auto row = [&](const char *name, const std::function<void()> &product) {
        return Json{{"kernel", name},
                    {"rate", kRows * kSize * kSize / 1e9 / best_seconds(kRepeats, product)},
                    {"unit", "GMAC/s"}};
    };
    const Buffer<uint8_t> from(kCopyBytes), to(kCopyBytes);
    std::fill_n(from.data(), kCopyBytes, 1);
    return {row("7-bit by 7-bit product",
                [&] {
                    kernels::multiply_i7({coarse.data(), kSize}, ones.data(), kRows, {weights.data(), kSize, kSize},
                                         ones.data(), {out.data(), kSize});
                }),
            row("16-bit by 8-bit product",
                [&] {
                    kernels::multiply({{fixed.data(), kSize},
                                       ones.data(),
                                       kRows,
                                       kSize,
                                       {weights.data(), kSize, kSize},
                                       nullptr,
                                       {out.data(), kSize}});
                }),
            row("float product",
                [&] {
                    kernels::multiply_floats({ones.data(), kSize}, false, {ones.data(), kSize}, {out.data(), kSize},
                                             kRows, kSize, kSize);
                }),
            {{"kernel", "memcpy"},
             {"rate", kCopyBytes / 1e9 / best_seconds(9, [&] { std::memcpy(to.data(), from.data(), kCopyBytes); })},
             {"unit", "GB/s"}}};
}

} // namespace kvseq::bench
