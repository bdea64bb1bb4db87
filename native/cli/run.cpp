#include "cli/generator.h"

#include <iostream>

namespace kvseq::cli {

int run(const Arguments &arguments) {
    arguments.require("model");
    arguments.require_words(0, "");
    const int64_t most = arguments.integer("predict", -1, -1, INT32_MAX);
    const std::string text = arguments.prompt();
    const bool json = arguments.has("json");

    Generator generator(arguments);
    const Tokens prompt = generator.tokenize(text);
    catch_interrupts();
    const Generator::Outcome outcome = generator.complete(prompt, most, !json);
    if (json) {
        std::cout << dump({{"text", outcome.text},
                           {"prompt_tokens", prompt.size()},
                           {"cached_tokens", outcome.cached},
                           {"evaluated_tokens", outcome.evaluated},
                           {"generated_tokens", outcome.generated},
                           {"drafted_tokens", outcome.drafted},
                           {"accepted_tokens", outcome.accepted},
                           {"first_token_seconds", outcome.first_token_seconds}});
    }
    std::cout << '\n' << std::flush;
    return interrupted() ? kInterrupted : 0;
}

} // namespace kvseq::cli
