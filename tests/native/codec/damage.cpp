// Damaged bytes are refused, or at worst decode to wrong values. They never crash a decoder.
#include "codec/container.h"
#include "coding.h"

namespace kvseq::test {
namespace {

using namespace codec;

// Flips one bit. Every fourth payload is cut short first, and in every third the bit is among the headers.
Bytes damaged_copy(const Bytes &payload, int attempt, Random &random) {
    constexpr size_t kHeaderBytes = 120;
    Bytes copy = payload;
    if (attempt % 4 == 0) {
        copy.resize(1 + random() % payload.size());
    }
    const size_t n_candidates = attempt % 3 == 0 ? std::min(copy.size(), kHeaderBytes) : copy.size();
    const size_t bit = random() % 8;
    copy[random() % n_candidates] ^= 1 << bit;
    return copy;
}

TEST(damaged_payloads_are_refused_or_decode_safely) {
    SyntheticShape shape;
    shape.n_layers = 2;
    shape.n_heads = 2;
    shape.is_v_transposed = true;
    const Synthetic source(70, shape);
    Random random(8);
    for (const Method method : kAllMethods) {
        // Damage can change a payload's method, so the decoder is always offered a profile.
        const EncodeParams with_profile = params_for(source, uses_profile(method) ? method : Method::calibrated);
        const EncodedChunk intact = encode_all(source, params_for(source, method))[0];
        int n_refused = 0;
        for (int attempt = 0; attempt < 600; ++attempt) {
            const EncodedChunk damaged{intact.begin, intact.count, damaged_copy(intact.payload, attempt, random)};
            const kvseq_status status = status_of([&] { source.decode({damaged.view()}, with_profile, 1); });
            CHECK(status == KVSEQ_OK || status == KVSEQ_ERR_FORMAT);
            if (status != KVSEQ_OK) {
                ++n_refused;
            }
        }
        CHECK(n_refused > 200);
    }
}

Synthetic tiny_transposed_state() {
    SyntheticShape shape;
    shape.n_layers = 1;
    shape.n_heads = 1;
    shape.is_v_transposed = true;
    return Synthetic(9, shape);
}

TEST(every_truncation_of_a_state_or_a_container_is_noticed) {
    const Synthetic source = tiny_transposed_state();
    const View whole = source.built.bytes.view();
    for (size_t size = 0; size < whole.size; ++size) {
        const Bytes cut = View(whole.data, size).copy();
        CHECK(status_of([&] { require_valid(!state::parse(cut).is_truncated, "cut short"); }) == KVSEQ_ERR_FORMAT);
    }

    Pool pool(1);
    const Bytes packed = pack(whole, state::parse(whole), {}, {}, pool);
    for (size_t offset = 0; offset < packed.size(); ++offset) {
        Bytes flipped = packed;
        flipped[offset] ^= 4;
        CHECK(status_of([&] { Container::read(flipped); }) == KVSEQ_ERR_FORMAT);
        const Bytes cut = View(packed.data(), offset).copy();
        CHECK(status_of([&] { Container::read(cut); }) == KVSEQ_ERR_FORMAT);
    }
}

TEST(no_container_is_written_that_could_not_be_read) {
    Pool pool(1);
    const Synthetic source = tiny_transposed_state();

    // A state that contradicts itself is kept as opaque bytes.
    state::Layout layout = source.layout;
    layout.v_element_bytes = 4; // though the values are f16
    const state::Built odd = state::build(layout);
    const state::Parsed parsed = state::parse(odd.bytes.view());
    CHECK(parsed.is_damaged && !parsed.kv);
    const Bytes packed = pack(odd.bytes.view(), parsed, {}, {}, pool);
    CHECK(unpack(Container::read(packed), nullptr, nullptr, pool).view().copy() == odd.bytes.view().copy());

    // More tokens than `replay` can read back are refused.
    const View whole = source.built.bytes.view();
    state::Parsed too_long = state::parse(whole);
    too_long.layout.head.tokens.resize((size_t{1} << 22) + 1);
    EncodeParams replay;
    replay.level = Level::replay;
    CHECK(status_of([&] { pack(whole, too_long, {}, replay, pool); }) == KVSEQ_ERR_FORMAT);
}

} // namespace
} // namespace kvseq::test
