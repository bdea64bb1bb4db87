// The least that native tests need. pytest lists, runs and reports them: see tests/test_native.py.
#pragma once

#include "base/cpu.h"
#include "base/error.h"

#include <map>
#include <random>
#include <vector>

namespace kvseq::test {

using Random = std::mt19937;

std::map<std::string, void (*)()> &all_tests();
bool add_test(const char *name, void (*body)()) noexcept;
[[noreturn]] void failed(const char *file, int line, const char *condition);

// The status that `body` throws, or KVSEQ_OK.
template <class Body> kvseq_status status_of(const Body &body) {
    try {
        body();
        return KVSEQ_OK;
    } catch (const Error &error) {
        return error.status();
    }
}

// Every instruction set that this CPU has.
inline std::vector<Isa> all_isas() {
    std::vector all{Isa::scalar};
    for (const Isa other : {Isa::neon, Isa::avx2, Isa::avx512}) {
        if (other == best_isa() || (other == Isa::avx2 && best_isa() == Isa::avx512)) {
            all.push_back(other);
        }
    }
    return all;
}

// Repeatable on every platform, which the standard distributions are not.
inline float uniform(Random &random) { return static_cast<float>(random() >> 8) * 0x1p-24F; }
inline float noise(Random &random) {
    float sum = -2;
    for (int i = 0; i < 4; ++i) {
        sum += uniform(random);
    }
    return 1.732F * sum;
}

} // namespace kvseq::test

#define TEST(name)                                                                                                     \
    static void name();                                                                                                \
    static const bool name##_added = kvseq::test::add_test(#name, name);                                               \
    static void name()

#define CHECK(...) ((__VA_ARGS__) ? void() : kvseq::test::failed(__FILE__, __LINE__, #__VA_ARGS__))
