// `kvseq warm`: stores a prompt ahead of its first use, and generates nothing.
#include "cli/c_api.h"
#include "cli/commands.h"
#include "cli/generator.h"
#include "cli/given_prompt.h"
#include "cli/interrupt.h"
#include "cli/report.h"

#include <iostream>

namespace kvseq::cli {
namespace {

Arguments with_warming_options(Arguments arguments) {
    StoreOptions &store = arguments.options().store;
    store.is_warming = true;
    store.is_self_contained = arguments.has("shared") || arguments.has("no-deltas");
    return arguments;
}

void publish_prompt(const kvseq_options &options, const std::string &text) {
    ReportBuffer unused_report;
    check(kvseq_manage(&options, "push", /*id=*/nullptr, text.data(), text.size(), unused_report.out()));
}

void print_warm_report(const Json &report) {
    std::cout << report.at("prompt_tokens") << " tokens stored";
    if (report.at("pinned").get<bool>()) {
        std::cout << " and pinned";
    }
    if (report.at("published").get<bool>()) {
        std::cout << " and published";
    }
    std::cout << "; " << report.at("cached_tokens") << " were already stored\n";
}

} // namespace

int warm_command(const Arguments &arguments) {
    arguments.require("model");
    arguments.require_no_positionals();
    Arguments warming = with_warming_options(arguments);
    const GivenPrompt given(warming);
    const bool pins = arguments.has("pin");
    const bool publishes = arguments.has("shared");

    Generator generator(warming);
    const Tokens prompt = generator.tokenize(given.text());
    catch_interrupts();
    ReplyOptions no_reply;
    no_reply.max_tokens = 0;
    const Completion completion = generator.complete(prompt, no_reply);
    if (is_interrupted()) {
        return kExitInterrupted;
    }

    generator.confirm_stored(prompt, pins);
    if (publishes) {
        publish_prompt(warming.options(), given.text());
    }
    const Json report = {{"prompt_tokens", prompt.size()},
                         {"cached_tokens", completion.n_cached},
                         {"pinned", pins},
                         {"published", publishes}};
    print_report(arguments, report, print_warm_report);
    return kExitSuccess;
}

} // namespace kvseq::cli
