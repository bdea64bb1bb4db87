#include "base/cpu.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string_view>

#if KVSEQ_ARM && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvseq {
namespace {

Isa isa_from_environment() {
    const char *variable = std::getenv("KVSEQ_ISA");
    const std::string_view wanted = variable ? variable : "";
    if (wanted == "scalar") {
        return Isa::scalar;
    }
    if (wanted == "avx2") {
        return std::min(Isa::avx2, best_isa());
    }
    return best_isa();
}

std::atomic<Isa> &chosen_isa() {
    static std::atomic<Isa> chosen = isa_from_environment();
    return chosen;
}

} // namespace

Isa best_isa() {
#if KVSEQ_X86
    // Every CPU with these two also has F16C and LZCNT.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
        return __builtin_cpu_supports("avx512vnni") ? Isa::avx512 : Isa::avx2;
    }
#elif KVSEQ_ARM && defined(__APPLE__)
    return Isa::neon;
#elif KVSEQ_ARM && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
        return Isa::neon;
    }
#endif
    return Isa::scalar;
}

Isa isa() { return chosen_isa().load(std::memory_order_relaxed); }

void use_isa(Isa choice) { chosen_isa() = choice; }

} // namespace kvseq
