// Checkpoints of a sliding window.
#include "codec/checkpoint.h"

#include "fixtures/native/synthetic.h"

#include <algorithm>

namespace kvseq::test {
namespace {

codec::EncodeParams params_with_window(const Synthetic &source, bool calibrated) {
    codec::EncodeParams params = source.encode_params(Level::high, calibrated);
    params.window_geometry = [&source](const state::Shape &) { return source.geometry; };
    if (calibrated) {
        const auto profile = std::make_shared<codec::Profile>(*params.profile);
        profile->window = params.profile;
        params.profile = profile;
    }
    return params;
}

// The window first moves by small uneven steps, and then once by more than its length.
uint32_t next_window_end(uint32_t end) { return end < 400 ? end + 1 + end % 37 : end + 300; }

// Does what a conversation does: restores the last checkpoint, adds tokens, and saves a checkpoint again.
void check_sliding_window(const Synthetic &source, bool calibrated) {
    constexpr uint32_t kWindow = 200;
    constexpr double kMaxError = 0.055; // that of quantizing once
    const codec::EncodeParams params = params_with_window(source, calibrated);
    const codec::ProfileSource profiles = [&](const Digest &) { return params.profile; };
    Pool pool(2);
    Bytes coded;
    Buffer<uint8_t> restored;
    for (uint32_t end = 150; end <= source.layout.n_tokens; end = next_window_end(end)) {
        // The window holds restored rows as far as the last checkpoint reached, and exact rows from there.
        const uint32_t begin = end - std::min(end, kWindow);
        const state::Built window = state::build(source.layout.for_range(/*id=*/0, /*tokens=*/{}, begin, end));
        window.kv.copy_from(source.built.kv, begin, end);
        uint32_t restored_end = begin;
        if (restored.size() > 0) {
            const state::Kv before = state::parse(restored.view()).kv.value();
            restored_end = std::max(before.end(), begin);
            window.kv.copy_from(before, begin, restored_end);
        }

        const View bytes = window.bytes.view();
        coded = codec::encode_checkpoint(bytes, state::parse(bytes), source.tokens(), params, coded, pool);
        restored = codec::decode_checkpoint(coded, source.tokens(), profiles, /*converter=*/nullptr, pool);

        const state::Kv after = state::parse(restored.view()).kv.value();
        CHECK(restored.size() == bytes.size);
        CHECK(static_cast<bool>(codec::profile_of_checkpoint(coded)) == calibrated);
        CHECK(distance(source.built.kv, after, begin, end) < kMaxError);
        if (restored_end > begin) {
            CHECK(distance(window.kv, after, begin, restored_end) == 0);
        } else {
            CHECK(coded.size() < bytes.size / 2);
        }
    }
}

TEST(a_window_that_slides_is_quantized_once) {
    SyntheticShape shape;
    shape.is_v_transposed = true;
    const Synthetic source(700, shape);
    check_sliding_window(source, /*calibrated=*/false);
    check_sliding_window(source, /*calibrated=*/true);
}

} // namespace
} // namespace kvseq::test
