// With no argument, this program lists its tests. With the name of a test, it runs that one, and aborts if it fails.
#include "fixtures/native/check.h"

#include <cstdio>

int main(int argc, char **argv) {
    const auto &tests = kvseq::test::all_tests();
    if (argc != 2) {
        for (const auto &[name, body] : tests) {
            std::puts(name.c_str());
        }
        return 0;
    }
    const auto test = tests.find(argv[1]);
    if (test == tests.end()) {
        std::fprintf(stderr, "no test is named %s\n", argv[1]);
        return 2;
    }
    const auto &[name, body] = *test;
    body();
    return 0;
}
