// Picks the instruction set at run time. Every path computes the same bits: integer kernels are exact,
// and floating-point loops keep one order of operations and are built without fused multiply-adds.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#define KVSEQ_X86 1
#define KVSEQ_AVX2 __attribute__((target("avx2,f16c,bmi,bmi2,lzcnt,popcnt")))
#else
#define KVSEQ_X86 0
#endif

#if defined(__aarch64__)
#define KVSEQ_ARM 1
#else
#define KVSEQ_ARM 0
#endif

namespace kvseq {

// `avx512` is AVX2 with VNNI's products, and `neon` includes the dot products of ARMv8.2.
enum class Isa : uint8_t { scalar, neon, avx2, avx512 };

// The best set that this CPU has, unless KVSEQ_ISA (scalar or avx2) or use_isa() chose another.
Isa isa();
Isa best_isa();
void use_isa(Isa choice);

#if KVSEQ_X86
template <class Body> KVSEQ_AVX2 __attribute__((flatten, noinline)) void compiled_for_avx2(const Body &body) { body(); }
#endif

// Runs plain loops, which the compiler vectorizes once for each instruction set.
template <class Body> void vectorized(const Body &body) {
#if KVSEQ_X86
    if (isa() >= Isa::avx2) {
        compiled_for_avx2(body);
        return;
    }
#endif
    body();
}

} // namespace kvseq
