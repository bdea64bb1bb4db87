// `kvseq run`: completes one prompt.
#include "base/json.h"
#include "base/log.h"
#include "cli/commands.h"
#include "cli/generator.h"
#include "cli/interrupt.h"

#include <iostream>

namespace kvseq::cli {

int run_command(const Arguments &arguments) {
    arguments.require("model");
    arguments.require_no_positionals();
    const bool prints_json = arguments.has("json");
    ReplyOptions reply;
    reply.max_tokens = max_reply_tokens(arguments);
    reply.prints_text = !prints_json;
    const std::string text = arguments.prompt();

    Generator generator(arguments);
    const Tokens prompt = generator.tokenize(text);
    catch_interrupts();
    const Completion completion = generator.complete(prompt, reply);

    if (prints_json) {
        std::cout << dump({{"text", completion.text},
                           {"prompt_tokens", prompt.size()},
                           {"cached_tokens", completion.n_cached},
                           {"evaluated_tokens", completion.n_evaluated},
                           {"generated_tokens", completion.n_generated},
                           {"drafted_tokens", completion.n_drafted},
                           {"accepted_tokens", completion.n_accepted},
                           {"first_token_seconds", completion.first_token_seconds}});
    }
    std::cout << '\n' << std::flush;
    if (!prints_json && !completion.summary.empty()) {
        note(completion.summary);
    }
    return is_interrupted() ? kExitInterrupted : kExitSuccess;
}

} // namespace kvseq::cli
