// The conversions between f16 and f32.
#include "fixtures/native/check.h"
#include "kernels/gemm.h"

#include <cmath>

namespace kvseq::test {
namespace {

std::vector<uint16_t> all_finite_f16s() {
    constexpr uint32_t kExponentBits = 0x7c00;
    std::vector<uint16_t> finite;
    for (uint32_t pattern = 0; pattern <= UINT16_MAX; ++pattern) {
        if ((pattern & kExponentBits) != kExponentBits) {
            finite.push_back(pattern);
        }
    }
    return finite;
}

std::vector<uint16_t> rounded_to_f16(const std::vector<float> &values) {
    std::vector<uint16_t> rounded(values.size());
    kernels::f32_to_f16(values.data(), rounded.data(), values.size());
    return rounded;
}

TEST(f16_converts_alike_everywhere) {
    const std::vector<uint16_t> finite = all_finite_f16s();
    // Five values that saturate, and three ties that round to even. Together they fill a vector.
    const std::vector<float> edge_cases{65519, 65520, 1e30F, -INFINITY, NAN, 0x1p-25F, 0x3p-25F, 1 + 0x1p-11F};
    const std::vector<uint16_t> rounded_edge_cases{0x7bff, 0x7bff, 0x7bff, 0xfbff, 0xfbff, 0, 2, 0x3c00};

    // These range from below the smallest f16 to above the largest.
    Random random(1);
    std::vector<float> samples(100000);
    for (float &sample : samples) {
        const float scale = std::exp2(uniform(random) * 46 - 28);
        sample = noise(random) * scale;
    }
    use_isa(Isa::scalar);
    const std::vector<uint16_t> rounded_samples = rounded_to_f16(samples);

    for (const Isa isa : all_isas()) {
        use_isa(isa);
        std::vector<float> widened(finite.size());
        kernels::f16_to_f32(finite.data(), widened.data(), finite.size());
        CHECK(widened[0x0001] == 0x1p-24F);
        CHECK(widened[0x3c00] == 1);
        CHECK(rounded_to_f16(widened) == finite);
        CHECK(rounded_to_f16(edge_cases) == rounded_edge_cases);
        CHECK(rounded_to_f16(samples) == rounded_samples);
    }
}

} // namespace
} // namespace kvseq::test
