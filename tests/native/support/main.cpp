// With no argument, lists the tests. With a name, runs that one.
#include "support/check.h"

#include <cstdio>
#include <cstdlib>

namespace kvseq::test {

std::map<std::string, void (*)()> &all_tests() {
    static std::map<std::string, void (*)()> tests;
    return tests;
}

bool add_test(const char *name, void (*body)()) noexcept { return all_tests().emplace(name, body).second; }

void failed(const char *file, int line, const char *condition) {
    std::fprintf(stderr, "%s:%d: not true: %s\n", file, line, condition);
    std::_Exit(1);
}

} // namespace kvseq::test

int main(int argc, char **argv) {
    if (argc == 2) {
        kvseq::test::all_tests().at(argv[1])();
        return 0;
    }
    for (const auto &test : kvseq::test::all_tests()) {
        std::puts(test.first.c_str());
    }
}
