// Conversions between f16 and f32. The scalar ones compute every case and then select, so that their loops vectorize.
#include "kernels/gemm.h"
#include "kernels/microkernels.h"

namespace kvseq::kernels {
namespace {

constexpr uint32_t kF16Sign = 0x8000;
constexpr uint32_t kF16MinNormal = 0x0400;
constexpr uint32_t kF16Infinity = 0x7c00;
constexpr uint32_t kF32Sign = 0x80000000;
constexpr uint32_t kF32Infinity = 0x7f800000;

// An f32 has 23 bits of mantissa to an f16's 10, and its exponent's bias is 127 to an f16's 15.
constexpr int kExtraMantissaBits = 23 - 10;
constexpr uint32_t kBiasDifference = (127 - 15) << 23;
// The smallest normal f16, as the bits of an f32.
constexpr uint32_t kF16MinNormalAsF32 = (kF16MinNormal << kExtraMantissaBits) + kBiasDifference;

uint32_t bits_of(float value) { return load<uint32_t>(&value); }
float float_of(uint32_t bits) { return load<float>(&bits); }

float widen(uint16_t f16) {
    const uint32_t magnitude = f16 & ~kF16Sign;
    const float subnormal = static_cast<float>(magnitude) * 0x1p-24F;
    const float normal = float_of((magnitude << kExtraMantissaBits) + kBiasDifference);
    const float finite = magnitude < kF16MinNormal ? subnormal : normal;
    const uint32_t infinity_or_nan = (magnitude << kExtraMantissaBits) | kF32Infinity;
    const uint32_t bits = magnitude >= kF16Infinity ? infinity_or_nan : bits_of(finite);
    return float_of(bits | ((f16 & kF16Sign) << 16));
}

uint16_t narrow(float value) {
    // NaN fails the first comparison, and so becomes -kMaxF16, as it does in the vector code.
    value = value > -kMaxF16 ? value : -kMaxF16;
    value = value < kMaxF16 ? value : kMaxF16;
    const uint32_t sign = (bits_of(value) >> 16) & kF16Sign;
    const uint32_t magnitude = bits_of(value) & ~kF32Sign;

    // The floats from 0.5 to 1 are 2^-24 apart, as subnormal f16s are. So adding 0.5 makes the CPU do the rounding.
    const uint32_t subnormal = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);

    // Adding just under half of the last bit kept, and one more if that bit is odd, rounds to nearest even.
    constexpr uint32_t kJustUnderHalf = (1 << (kExtraMantissaBits - 1)) - 1;
    const uint32_t last_bit_kept = (magnitude >> kExtraMantissaBits) & 1;
    const uint32_t normal = (magnitude - kBiasDifference + kJustUnderHalf + last_bit_kept) >> kExtraMantissaBits;

    return static_cast<uint16_t>(sign | (magnitude < kF16MinNormalAsF32 ? subnormal : normal));
}

} // namespace

void f16_to_f32(const uint16_t *from, float *to, size_t count) {
    size_t n_done = 0;
#if KVSEQ_X86
    if (isa() >= Isa::avx2) {
        n_done = f16_to_f32_avx2(from, to, count);
    }
#elif KVSEQ_ARM
    if (isa() == Isa::neon) {
        n_done = f16_to_f32_neon(from, to, count);
    }
#endif
    for (size_t i = n_done; i < count; ++i) {
        to[i] = widen(from[i]);
    }
}

void f32_to_f16(const float *from, uint16_t *to, size_t count) {
    size_t n_done = 0;
#if KVSEQ_X86
    if (isa() >= Isa::avx2) {
        n_done = f32_to_f16_avx2(from, to, count);
    }
#elif KVSEQ_ARM
    if (isa() == Isa::neon) {
        n_done = f32_to_f16_neon(from, to, count);
    }
#endif
    for (size_t i = n_done; i < count; ++i) {
        to[i] = narrow(from[i]);
    }
}

} // namespace kvseq::kernels
