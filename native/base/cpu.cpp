#include "base/cpu.h"

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace kvseq {
namespace {

std::atomic<Isa> &chosen() {
    static std::atomic<Isa> value = [] {
        const char *name = std::getenv("KVSEQ_ISA");
        return name && std::string_view(name) == "scalar" ? Isa::scalar : best_isa();
    }();
    return value;
}

} // namespace

Isa best_isa() {
#if KVSEQ_X86
    // Every CPU with these two also has F16C and LZCNT.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2")) {
        return Isa::avx2;
    }
#endif
    return Isa::scalar;
}

Isa isa() { return chosen().load(std::memory_order_relaxed); }
void use_isa(Isa choice) { chosen() = choice; }

} // namespace kvseq
