// The codec's bytes depend on its input alone: not on the CPU, the number of threads or the cache's layout.
#include "coding.h"

namespace kvseq::test {
namespace {

using namespace codec;

TEST(instruction_sets_threads_and_transposition_change_no_byte) {
    constexpr uint32_t kLength = 601;
    const Synthetic source(kLength);
    SyntheticShape transposed_shape;
    transposed_shape.is_v_transposed = true;
    const Synthetic transposed(kLength, transposed_shape);

    for (const Method method : kAllMethods) {
        const EncodeParams params = params_for(source, method);
        const Chunks chunks = encode_all(source, params);
        const state::Built decoded = source.decode(views_of(chunks), params);
        const double error = distance(source.kv(), decoded.kv, 0, kLength);
        if (method == Method::lossless) {
            CHECK(error == 0);
        } else {
            CHECK(error > 0.01 && error < kHighError);
        }

        for (const Isa isa : all_isas()) {
            use_isa(isa);
            for (const int n_threads : {1, 5}) {
                CHECK(have_same_payloads(encode_all(transposed, params, n_threads), chunks));
                const state::Built again = transposed.decode(views_of(chunks), params, n_threads);
                CHECK(distance(decoded.kv, again.kv, 0, kLength) == 0);
            }
        }
    }
}

// A synthetic state's own values are made with sin and cos, which may differ between machines. These lie in [0.5, 2).
void fill_with_portable_values(const state::Kv &kv) {
    Random random(3);
    std::vector<uint16_t> row(kv.shape.tensors[0].width());
    for (size_t tensor = 0; tensor < kv.shape.tensors.size(); ++tensor) {
        for (size_t position = 0; position < kv.n_tokens; ++position) {
            for (uint16_t &value : row) {
                value = static_cast<uint16_t>(0x3800 + random() % 0x800);
            }
            kv.write(kv.all_of(tensor), position, 1, row.data(), 0);
        }
    }
}

// A change to rate control changes this digest. Nothing else should.
TEST(every_machine_writes_the_same_bytes) {
    const std::string digest_on_x86_64 = "1dac4aed6ae2e1452302ca005a705092";
    const Synthetic source(300);
    fill_with_portable_values(source.kv());

    Writer all;
    for (const Method method : kAllMethods) {
        const EncodeParams params = params_for(source, method);
        const Chunks chunks = encode_all(source, params);
        for (const EncodedChunk &chunk : chunks) {
            all.raw(chunk.payload);
        }
        all.raw(source.decode(views_of(chunks), params).bytes.view());
    }
    const std::string found = digest(all.bytes).hex();
    if (found != digest_on_x86_64) {
        fail(KVSEQ_ERR_INTERNAL, "the digest is ", found);
    }
}

} // namespace
} // namespace kvseq::test
