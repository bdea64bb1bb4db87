#include "codec/checkpoint.h"
#include "fixtures/native/synthetic.h"

namespace kvseq::test {
namespace {

using namespace codec;

TEST(a_window_that_slides_is_quantized_once) {
    constexpr uint32_t kWindow = 200;
    const Synthetic source(700, true);
    Pool pool(2);
    for (const bool calibrated : {false, true}) {
        EncodeParams encode_params = source.encode_params(Level::high, calibrated);
        encode_params.window_geometry = [&](const state::Shape &) { return source.geometry; };
        if (calibrated) {
            const auto both = std::make_shared<Profile>(*encode_params.profile);
            both->window = encode_params.profile;
            encode_params.profile = both;
        }
        Bytes coded;
        Buffer<uint8_t> restored;
        for (uint32_t end = 150; end <= 700; end += end < 400 ? 1 + end % 37 : 300) {
            const uint32_t begin = end - std::min(end, kWindow);
            const state::Built window = state::build(source.layout.for_range(0, {}, begin, end));
            window.kv.copy_from(source.built.kv, begin, end);
            const auto before = restored.size() ? state::parse(restored.view()).kv : std::nullopt;
            const uint32_t n_held = before ? std::max(before->end(), begin) : begin;
            if (before) {
                window.kv.copy_from(*before, begin, n_held);
            }
            const View bytes = window.bytes.view();
            coded = encode_checkpoint(bytes, state::parse(bytes), source.tokens(), encode_params, coded, pool);
            restored = decode_checkpoint(
                coded, source.tokens(), [&](const Digest &) { return encode_params.profile; }, nullptr, pool);
            const state::Kv after = state::parse(restored.view()).kv.value();
            CHECK(restored.size() == bytes.size && bool(profile_of_checkpoint(coded)) == calibrated);
            CHECK(n_held == begin || distance(window.kv, after, begin, n_held) == 0);
            CHECK(distance(source.built.kv, after, begin, end) < 0.055);
            CHECK(n_held > begin || coded.size() < bytes.size / 2);
        }
    }
}

} // namespace
} // namespace kvseq::test
