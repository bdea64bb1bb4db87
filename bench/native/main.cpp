// kvseq-bench runs one native benchmark, and prints its rows as JSON.
#include "bench.h"

#include <iostream>
#include <optional>
#include <string>
#include <vector>

namespace kvseq::bench {
namespace {

constexpr const char *kUsage = R"(usage: kvseq-bench BENCHMARK

  entropy FILE.kvsq
  kernels
  decoder FILE.kvsq
  lookup
  eviction
  growth TOKENS LEVEL
  turboquant MODEL STATE_IN STATE_OUT BITS
  gradient MODEL
  ablation MODEL FIT.txt TEST.txt
  rate-rules MODEL TEXT.txt
  paper MODEL DRAFT_MODEL TEXT.txt

`decoder` and the last three need the model's profile, in the cache's folder ($KVSEQ_DIR).
)";

Settings settings_for(const Path &model) {
    Settings settings;
    settings.model.path = model;
    return settings;
}

// Returns nothing if there is no such benchmark, or it takes another number of arguments.
std::optional<Json> run_benchmark(const std::string &name, const std::vector<std::string> &arguments) {
    if (name == "entropy" && arguments.size() == 1) {
        return entropy(arguments[0]);
    }
    if (name == "decoder" && arguments.size() == 1) {
        return decoder(arguments[0]);
    }
    if (name == "kernels" && arguments.empty()) {
        return kernels();
    }
    if (name == "lookup" && arguments.empty()) {
        return lookup();
    }
    if (name == "eviction" && arguments.empty()) {
        return eviction();
    }
    if (name == "growth" && arguments.size() == 2) {
        return growth(std::stoul(arguments[0]), parse_level(arguments[1]));
    }
    if (name == "turboquant" && arguments.size() == 4) {
        return turboquant(arguments[0], arguments[1], arguments[2], std::stoi(arguments[3]));
    }
    if (name == "gradient" && arguments.size() == 1) {
        return gradient(settings_for(arguments[0]));
    }
    if (name == "ablation" && arguments.size() == 3) {
        return ablation(settings_for(arguments[0]), arguments[1], arguments[2]);
    }
    if (name == "rate-rules" && arguments.size() == 2) {
        return rate_rules(settings_for(arguments[0]), arguments[1]);
    }
    if (name == "paper" && arguments.size() == 3) {
        Settings settings = settings_for(arguments[0]);
        settings.draft_model = arguments[1];
        return Json::array({paper(settings, arguments[2])});
    }
    return std::nullopt;
}

} // namespace
} // namespace kvseq::bench

int main(int argc, char **argv) {
    try {
        if (argc >= 2) {
            const std::vector<std::string> arguments(argv + 2, argv + argc);
            const std::optional<kvseq::Json> rows = kvseq::bench::run_benchmark(argv[1], arguments);
            if (rows) {
                std::cout << kvseq::dump(*rows);
                return 0;
            }
        }
        std::cerr << kvseq::bench::kUsage;
        return 2;
    } catch (const std::exception &error) {
        std::cerr << "kvseq-bench: " << error.what() << '\n';
        return 1;
    }
}
