// Whole states, packed losslessly into .kvsq files.
#include "codec/container.h"

#include "base/pages.h"
#include "coding.h"

namespace kvseq::test {
namespace {

using namespace codec;

// Twelve variants cover the forms, transposition, trailers, extras and cell orders in several combinations.
state::Layout layout_variant(const Synthetic &source, int variant, state::Dialect dialect, Random &random) {
    state::Layout layout = source.layout;
    layout.dialect = dialect;
    if (variant % 3 == 0 || dialect != state::Dialect::version_4) { // the source's own head is a file's, of version 4
        layout.head = state::Head::sequence_buffer(2);
    }
    layout.n_streams = state::has_stream_count(dialect) ? 1 + random() % 4 : 1;
    layout.stream = random() % layout.n_streams;
    layout.sequence = static_cast<int32_t>(layout.stream);
    if (variant % 2 == 1) {
        layout.v_element_bytes = sizeof(uint16_t);
    }
    if (variant % 4 == 0) {
        layout.trailer = {'S', 'C', 'K', 'P', 1, 2, 3};
    }
    layout.extras = static_cast<state::Extras>(variant / 2 % 3);
    if (layout.has_cell_tokens()) {
        layout.cell_tokens = source.tokens();
    }
    if (variant >= 6) {
        for (uint32_t position = 0; position < layout.n_tokens; ++position) {
            layout.cells.push_back(5 * position % layout.n_tokens);
        }
    }
    return layout;
}

TEST(states_keep_their_layout_through_a_container) {
    constexpr uint32_t kLength = 37; // a prime, so that any stride permutes the cells
    const Synthetic source(kLength);
    Random random(9);
    Pool pool(2);
    for (const state::Dialect dialect : {state::Dialect::version_4, state::Dialect::version_3,
                                         state::Dialect::version_2, state::Dialect::version_2_one_stream}) {
        for (int variant = 0; variant < 12; ++variant) {
            const state::Built built = state::build(layout_variant(source, variant, dialect, random));
            built.kv.copy_from(source.kv(), 0, kLength);

            const state::Parsed parsed = state::parse(built.bytes.view());
            CHECK(parsed.kv && distance(source.kv(), *parsed.kv, 0, kLength) == 0);
            const Bytes packed = pack(built.bytes.view(), parsed, {}, {}, pool);
            CHECK(unpack(Container::read(packed), nullptr, nullptr, pool).view().copy() == built.bytes.view().copy());
        }
    }
}

// Released input is overwritten here, so that reading it again would show in the output.
constexpr uint8_t kReleasedByte = 0xff;

void overwrite_released(View part) { std::fill_n(const_cast<uint8_t *>(part.data), part.size, kReleasedByte); }

bool is_mostly_released(const Bytes &bytes) {
    const auto n_released = static_cast<size_t>(std::count(bytes.begin(), bytes.end(), kReleasedByte));
    return n_released > bytes.size() * 8 / 10;
}

void check_lossless_container(const Synthetic &source, Pool &pool) {
    const Bytes original = source.built.bytes.view().copy();
    const Bytes input = source.built.bytes.view().copy();
    const Bytes packed = pack(input, state::parse(input), {}, {}, pool, overwrite_released);
    CHECK(is_mostly_released(input));

    const Container container = Container::read(packed);
    const Chunks stored = encode_all(source, params_for(source, Method::lossless));
    CHECK(container.chunks.size() == stored.size());
    for (size_t i = 0; i < stored.size(); ++i) {
        CHECK(container.chunks[i].payload.copy() == stored[i].payload);
    }

    CHECK(unpack(container, nullptr, nullptr, pool, nullptr, overwrite_released).view().copy() == original);
    CHECK(is_mostly_released(packed));
}

TEST(a_lossless_container_holds_the_stores_chunks_and_reads_nothing_that_it_has_released) {
    for (const bool is_v_transposed : {false, true}) {
        SyntheticShape shape = kSmallShape;
        shape.is_v_transposed = is_v_transposed;
        const Synthetic source(kSegmentTokens + 300, shape);
        for (const int n_threads : {1, 10}) { // one tensor at a time, and three
            Pool pool(n_threads);
            check_lossless_container(source, pool);
        }
    }
}

TEST(releasing_pages_spares_the_bytes_on_either_side) {
    const Buffer<uint8_t> bytes(size_t{1} << 20);
    std::fill_n(bytes.data(), bytes.size(), 1);
    release_pages({bytes.data(), 100});
    release_pages({&bytes[1], bytes.size() - 2});
    CHECK(bytes[0] == 1);
    CHECK(bytes[bytes.size() - 1] == 1);
}

} // namespace
} // namespace kvseq::test
