#include "bench.h"
#include "fixtures/native/check.h"

#include <iostream>

int main(int argc, char **argv) { // NOLINT(bugprone-exception-escape)
    using namespace kvseq;
    const std::vector<std::string> words(argv + 1, argv + argc);
    const auto is = [&](const char *name, size_t n_arguments) {
        return words.size() == n_arguments + 1 && words[0] == name;
    };
    if (is("entropy", 1)) {
        std::cout << dump(bench::entropy(words[1]));
    } else if (is("kernels", 0)) {
        std::cout << dump(bench::kernels());
    } else if (is("lookup", 0)) {
        std::cout << dump(bench::lookup());
    } else if (is("eviction", 0)) {
        std::cout << dump(bench::eviction());
    } else if (is("growth", 2)) {
        std::cout << dump(bench::growth(std::stoul(words[1]), parse_level(words[2])));
    } else if (is("turboquant", 4)) {
        std::cout << dump(bench::turboquant(words[1], words[2], words[3], std::stoi(words[4])));
    } else if (is("ablation", 3)) {
        Settings settings;
        settings.model.path = words[1];
        std::cout << dump(bench::ablation(settings, words[2], words[3]));
    } else if (is("paper", 3)) {
        Settings settings;
        settings.model.path = words[1];
        settings.draft_model = words[2];
        std::cout << dump(Json::array({bench::paper(settings, words[3])}));
    } else {
        std::cerr
            << "usage: kvseq-bench entropy FILE.kvsq | kernels | lookup | eviction | ablation MODEL FIT.txt TEST.txt"
               " | paper MODEL DRAFT TEXT.txt | growth TOKENS LEVEL | turboquant MODEL IN OUT BITS\n";
        return 2;
    }
}
