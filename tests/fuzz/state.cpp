// llama.cpp's states: whatever is accepted must come back from `lossless` bit for bit.
#include "fuzz.h"

namespace kvseq::test {
namespace {

// Gives a state of five tokens with all that a plain one lacks: a second stream, cells out of order, and extras.
Bytes with_unusual_layout(const Synthetic &source) {
    state::Layout layout = source.layout;
    layout.head = state::Head::sequence_buffer(1);
    layout.n_streams = 2;
    layout.cells = {1, 0, 4, 2, 3};
    layout.extras = state::Extras::position_and_token;
    layout.cell_tokens = source.tokens();
    return state::build(layout).bytes.view().copy();
}

Bytes in_dialect(const Synthetic &source, state::Dialect dialect) {
    state::Layout layout = source.layout;
    layout.head = state::Head::sequence_buffer(0);
    layout.dialect = dialect;
    return state::build(layout).bytes.view().copy();
}

} // namespace

std::vector<Bytes> seeds() {
    std::vector<Bytes> all;
    for (const bool transposed : {false, true}) {
        const Synthetic source(/*n_tokens=*/5, {/*n_layers=*/1, /*n_heads=*/1, /*head_size=*/16, transposed});
        all.push_back(source.built.bytes.view().copy());
        all.push_back(with_unusual_layout(source));
        all.push_back(source.with_window(2));
        all.push_back(in_dialect(source, state::Dialect::version_2));
        all.push_back(in_dialect(source, state::Dialect::version_2_one_stream));
    }
    return all;
}

void consume(View input) {
    Pool pool(1);
    for (const bool has_values : {true, false}) {
        state::Parsed parsed = state::parse(input, has_values);
        state::parse_window(input, parsed);
        // As in `kvseq compress`, a cache that does not start at position 0 is kept as opaque bytes.
        if (parsed.kv && parsed.kv->begin != 0) {
            parsed.kv.reset();
        }
        const Bytes packed = codec::pack(input, parsed, Digest(), codec::EncodeParams(), pool);

        // The input may be refused, but a file that was written must never be.
        const auto round_trip = [&] {
            const Buffer<uint8_t> unpacked =
                codec::unpack(codec::Container::read(packed), /*profiles=*/nullptr, /*converter=*/nullptr, pool);
            CHECK(unpacked.view().copy() == input.copy());
        };
        CHECK(status_of(round_trip) == KVSEQ_OK);
    }
}

} // namespace kvseq::test
