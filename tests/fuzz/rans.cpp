// The four kinds of rANS stream. Every instruction set must agree on each input, and on whether to refuse it.
#include "codec/lossless/byte_codec.h"
#include "codec/lossless/f16_codec.h"
#include "entropy/residuals.h"
#include "entropy/token_trie.h"
#include "fuzz.h"

#include <algorithm>
#include <cstdlib>
#include <optional>

namespace kvseq::test {
namespace {

enum class Kind : uint8_t { residuals, f16, bytes, tokens };
constexpr int kKinds = 4;

// An input starts with these three bytes, which say what to decode the others as. Any values are valid.
struct InputHeader {
    uint8_t kind_code = 0;
    uint8_t extra_rows = 0;
    uint8_t extra_groups = 0;

    Kind kind() const { return static_cast<Kind>(kind_code % kKinds); }
    entropy::Extent extent() const {
        constexpr size_t kMaxGroups = 8;
        return {size_t{1} + extra_rows, (1 + extra_groups % kMaxGroups) * rans::kGroupSize};
    }
    size_t n_values() const { return extent().rows * extent().columns; }
};

using Values = std::vector<int16_t>;

Bytes encode_values(InputHeader header, const Values &values, bool sort_columns) {
    const entropy::Extent extent = header.extent();
    switch (header.kind()) {
    case Kind::residuals:
        return entropy::encode_residuals(values.data(), extent, sort_columns);
    case Kind::f16:
        return codec::encode_f16(reinterpret_cast<const uint16_t *>(values.data()), extent.rows, extent.columns);
    case Kind::bytes:
        return codec::encode_bytes(values, /*period=*/sizeof(int16_t));
    case Kind::tokens:
        break;
    }
    Tokens tokens(extent.rows);
    std::transform(values.data(), values.data() + extent.rows, tokens.begin(), [](int v) { return std::abs(v); });
    return entropy::encode_tokens(tokens);
}

Values decode_values(InputHeader header, View coded) {
    const entropy::Extent extent = header.extent();
    Values values(header.n_values());
    switch (header.kind()) {
    case Kind::residuals:
        entropy::decode_residuals(coded, extent, values.data());
        break;
    case Kind::f16:
        codec::decode_f16(coded, extent.rows, extent.columns, reinterpret_cast<uint16_t *>(values.data()));
        break;
    case Kind::bytes:
        codec::decode_bytes(coded, reinterpret_cast<uint8_t *>(values.data()), sizeof(int16_t) * values.size());
        break;
    case Kind::tokens:
        const Tokens tokens = entropy::decode_tokens(coded, extent.rows);
        std::transform(tokens.begin(), tokens.end(), values.begin(), [](int t) { return static_cast<int16_t>(t); });
        break;
    }
    return values;
}

// Gives nothing if the stream is refused.
std::optional<Values> try_decode_on(Isa isa, InputHeader header, View coded) {
    use_isa(isa);
    std::optional<Values> values;
    status_of([&] { values = decode_values(header, coded); });
    return values;
}

} // namespace

std::vector<Bytes> seeds() {
    const InputHeader small{/*kind_code=*/0, /*extra_rows=*/3, /*extra_groups=*/0};
    const InputHeader large{/*kind_code=*/0, /*extra_rows=*/40, /*extra_groups=*/2};
    Random random(1);
    std::vector<Bytes> all;
    for (const float scale : {0.5F, 4.0F, 900.0F}) {
        for (InputHeader header : {small, large}) {
            // A product of two noises has the heavy tails that escapes are for.
            Values values(header.n_values());
            std::generate(values.begin(), values.end(),
                          [&] { return static_cast<int16_t>(scale * noise(random) * noise(random)); });
            for (header.kind_code = 0; header.kind_code < kKinds; ++header.kind_code) {
                Writer out;
                out.put(header);
                out.raw(encode_values(header, values, /*sort_columns=*/scale > 1));
                all.push_back(std::move(out.bytes));
            }
        }
    }
    return all;
}

void consume(View input) {
    Reader in(input);
    const auto header = in.get<InputHeader>();
    const View coded = in.rest();
    const std::optional<Values> expected = try_decode_on(Isa::scalar, header, coded);
    for (const Isa isa : all_isas()) {
        CHECK(isa == Isa::scalar || try_decode_on(isa, header, coded) == expected);
    }
    require_valid(expected.has_value(), "refused");
}

} // namespace kvseq::test
