// llama.cpp's states: whatever is accepted must come back from `lossless` bit for bit.
#include "fuzz.h"

namespace kvseq::test {

std::vector<Bytes> seeds() {
    std::vector<Bytes> all;
    for (const bool transposed : {false, true}) {
        const Synthetic source(5, transposed, 1, 1);
        all.push_back(source.built.bytes.view().copy());
        state::Layout layout = source.layout;
        layout.head = state::Head::sequence_buffer(1);
        layout.n_streams = 2;
        layout.cells = {1, 0, 4, 2, 3};
        layout.extras = state::Extras::position_and_token;
        layout.cell_tokens = source.tokens();
        all.push_back(state::build(layout).bytes.view().copy());
        all.push_back(source.with_window(2));
    }
    return all;
}

void consume(View input) {
    Pool pool(1);
    for (const bool has_values : {true, false}) {
        state::Parsed parsed = state::parse(input, has_values);
        state::parse_window(input, parsed);
        if (parsed.kv && parsed.kv->begin != 0) {
            parsed.kv.reset();
        }
        const Bytes packed = codec::pack(input, parsed, {}, {}, pool);
        const auto round_trip = [&] {
            CHECK(codec::unpack(codec::Container::read(packed), nullptr, nullptr, pool).view().copy() == input.copy());
        };
        CHECK(status_of(round_trip) == KVSEQ_OK);
    }
}

} // namespace kvseq::test
