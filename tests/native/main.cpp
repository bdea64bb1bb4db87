// With no argument, lists the tests. With a name, runs that one.
#include "fixtures/native/check.h"

#include <cstdio>

int main(int argc, char **argv) {
    if (argc == 2) {
        kvseq::test::all_tests().at(argv[1])();
        return 0;
    }
    for (const auto &test : kvseq::test::all_tests()) {
        std::puts(test.first.c_str());
    }
}
