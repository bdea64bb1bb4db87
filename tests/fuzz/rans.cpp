// The four kinds of rANS stream. Every instruction set must agree on each input, and on whether to refuse it.
#include "codec/lossless/lossless.h"
#include "entropy/token_trie.h"
#include "fuzz.h"

namespace kvseq::test {
namespace {

enum Kind : uint8_t { residuals, halves, bytes, tokens, n_kinds };

struct Shape {
    uint8_t kind, rows, groups;

    entropy::Extent extent() const { return {rows + size_t{1}, (groups % 8 + size_t{1}) * rans::kGroup}; }
    size_t count() const { return extent().rows * extent().columns; }
};

std::vector<int16_t> decode(Shape shape, View coded) {
    std::vector<int16_t> values(shape.count());
    if (const int kind = shape.kind % n_kinds; kind == residuals) {
        entropy::decode_residuals(coded, shape.extent(), values.data());
    } else if (kind == halves) {
        codec::decode_f16(coded, shape.extent().rows, shape.extent().columns,
                          reinterpret_cast<uint16_t *>(values.data()));
    } else if (kind == bytes) {
        codec::decode_bytes(coded, reinterpret_cast<uint8_t *>(values.data()), 2 * values.size());
    } else {
        const Tokens ids = entropy::decode_tokens(coded, shape.extent().rows);
        std::transform(ids.begin(), ids.end(), values.begin(), [](int32_t id) { return static_cast<int16_t>(id); });
    }
    return values;
}

} // namespace

std::vector<Bytes> seeds() {
    Random random(1);
    std::vector<Bytes> all;
    for (const float spread : {0.5F, 4.0F, 900.0F}) {
        for (Shape shape : {Shape{0, 3, 0}, Shape{0, 40, 2}}) {
            std::vector<int16_t> values(shape.count());
            std::generate(values.begin(), values.end(),
                          [&] { return static_cast<int16_t>(spread * noise(random) * noise(random)); });
            const auto [rows, columns] = shape.extent();
            Tokens ids(rows);
            std::transform(values.data(), values.data() + rows, ids.begin(), [](int value) { return std::abs(value); });
            for (const Bytes &coded : {entropy::encode_residuals(values.data(), shape.extent(), spread > 1),
                                       codec::encode_f16(reinterpret_cast<uint16_t *>(values.data()), rows, columns),
                                       codec::encode_bytes(values, 2), entropy::encode_tokens(ids)}) {
                Writer out;
                out.put(shape);
                out.raw(coded);
                all.push_back(std::move(out.bytes));
                ++shape.kind;
            }
        }
    }
    return all;
}

void consume(View input) {
    Reader in(input);
    const auto shape = in.get<Shape>();
    const View coded = in.rest();
    std::vector<std::vector<int16_t>> results;
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        std::vector<int16_t> &values = results.emplace_back();
        status_of([&] { values = decode(shape, coded); });
        CHECK(values == results[0]);
    }
    require_sound(!results[0].empty(), "refused");
}

} // namespace kvseq::test
