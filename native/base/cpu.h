// Chooses the instruction set at run time, so that one binary runs on every CPU of its architecture.
//
// Every instruction set computes the same bits. The integer kernels are exact, and the floating-point loops keep one
// order of operations and are built without fused multiply-adds.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#define KVSEQ_X86 1
// Marks a function that may only be called if isa() is at least Isa::avx2.
#define KVSEQ_AVX2 __attribute__((target("avx2,f16c,bmi,bmi2,lzcnt,popcnt")))
// The same for Isa::avx512.
#define KVSEQ_AVX512 __attribute__((target("avx512f,avx512vnni")))
#else
#define KVSEQ_X86 0
#endif

#if defined(__aarch64__)
#define KVSEQ_ARM 1
#else
#define KVSEQ_ARM 0
#endif

namespace kvseq {

// Within one architecture, a later instruction set includes the earlier ones.
enum class Isa : uint8_t {
    scalar,
    neon,   // with the dot products of ARMv8.2
    avx2,   // with F16C, BMI2 and LZCNT
    avx512, // AVX2, and for matrix products AVX-512 with VNNI
};

// Returns the instruction set in use. That is best_isa(), unless use_isa() chose another or the environment variable
// KVSEQ_ISA is `scalar` or `avx2`.
Isa isa();

// Returns the best instruction set that this CPU has.
Isa best_isa();

// Chooses the instruction set for the whole process, for tests and benchmarks. The CPU must have it.
void use_isa(Isa choice);

#if KVSEQ_X86
// `flatten` inlines the body and all that it calls, so that they are compiled for AVX2 too.
template <class Body> KVSEQ_AVX2 __attribute__((flatten, noinline)) void compiled_for_avx2(const Body &body) { body(); }
template <class Body> KVSEQ_AVX512 __attribute__((flatten, noinline)) void compiled_for_avx512(const Body &body) {
    body();
}
#endif

// Runs `body`, which holds plain loops. The compiler vectorizes one copy of it for each instruction set.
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
