#include "cli/generator.h"

#include <iostream>

namespace kvseq::cli {

int warm(const Arguments &given) {
    Arguments arguments = given;
    const bool publishes = arguments.has("shared");
    arguments.options.store.is_self_contained = publishes || arguments.has("no-deltas");
    arguments.options.store.is_warming = true;
    arguments.require("model");
    arguments.require_words(0, "");
    const std::string text = arguments.prompt();

    Generator generator(arguments);
    const Tokens prompt = generator.tokenize(text);
    catch_interrupts();
    const size_t cached = generator.complete(prompt, 0, false).cached;
    if (interrupted()) {
        return kInterrupted;
    }
    const bool pinned = arguments.has("pin");
    generator.confirm_stored(prompt, pinned);
    if (publishes) {
        Result report;
        check(kvseq_manage(&arguments.options, "push", nullptr, text.data(), text.size(), report.out()));
    }
    if (arguments.has("json")) {
        std::cout << dump({{"prompt_tokens", prompt.size()},
                           {"cached_tokens", cached},
                           {"pinned", pinned},
                           {"published", publishes}})
                  << '\n';
    } else {
        std::cout << prompt.size() << " tokens stored" << (pinned ? " and pinned" : "")
                  << (publishes ? " and published" : "") << "; " << cached << " were already\n";
    }
    return 0;
}

} // namespace kvseq::cli
