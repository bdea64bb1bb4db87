#include "base/log.h"
#include "cli/commands.h"

#include <algorithm>
#include <csignal>
#include <iomanip>
#include <iostream>

namespace kvseq::cli {
namespace {

constexpr Command kCommands[] = {
    {"run", "-m MODEL (-p TEXT | -f FILE) [flags]", "Complete a prompt, restoring whatever of it was seen before.",
     "@model @prompt @cache @context @variant @sampling @drafting predictor reuse-edits no-cache json", run},
    {"chat", "-m MODEL [--name NAME] [flags]", "Chat, in conversations that resume at once.",
     "@model @cache @context @variant @sampling @drafting predictor reuse-edits name system-prompt reasoning "
     "chat-template-kwargs",
     chat},
    {"warm", "-m MODEL (-p TEXT | -f FILE) [--pin] [flags]",
     "Prefill a prompt and store it; with --shared, publish it too.",
     "@model @prompt @cache @context @variant model-draft predictor pin no-deltas json", warm},
    {"calibrate", "-m MODEL [--text FILE...] [flags]",
     "Fit the codec to a model, for entries about four times smaller.",
     "@model @context @variant model-draft text tokens profile json", calibrate},
    {"measure", "-m MODEL -f FILE [flags]", "Measure size, fidelity and restore time on your own text.",
     "@model @context @variant @predictor model-draft file tokens kl profile json", measure},
    {"compress", "STATE -m MODEL -o OUT.kvsq [flags]", "Compress a state that llama.cpp saved.",
     "@model @variant @predictor model-draft n-gpu-layers flash-attn output level kl profile", compress},
    {"decompress", "IN.kvsq -m MODEL -o STATE [flags]", "Turn a .kvsq file back into a state.",
     "@model @variant model-draft n-gpu-layers flash-attn output profile", decompress},
    {"inspect", "IN.kvsq [--json]", "Check and describe a .kvsq file.", "json", inspect},
    {"cache",
     "stats|list|verify|purge [flags]\n"
     "       kvseq cache why|pull -m MODEL (-p TEXT | -f FILE) [flags]\n"
     "       kvseq cache pin|unpin|remove|push (ID | -m MODEL (-p TEXT | -f FILE)) [flags]",
     "See, tidy and share what is stored.", "@model @prompt @cache @context @variant json", cache},
};

volatile std::sig_atomic_t caught_signal = 0;

std::string overview() {
    std::ostringstream out;
    out << "usage: kvseq COMMAND [flags]\n\nA compressed KV cache for llama.cpp: never prefill twice.\n\n";
    for (const Command &command : kCommands) {
        out << "  " << std::left << std::setw(12) << command.name << command.summary << "\n";
    }
    out << "\n`kvseq COMMAND --help` lists a command's flags, and `kvseq --version` gives the version.\n";
    return out.str();
}

bool asks_for_help(const std::string &word) { return word == "--help" || word == "-h"; }

int dispatch(const std::vector<std::string> &words) {
    if (words.empty()) {
        std::cerr << overview();
        return 2;
    }
    if (asks_for_help(words[0]) || words[0] == "help" || words[0] == "--version") {
        std::cout << (words[0] == "--version" ? join("kvseq ", kvseq_version(), "\n") : overview());
        return 0;
    }
    for (const Command &command : kCommands) {
        if (words[0] != command.name) {
            continue;
        }
        if (std::any_of(words.begin(), words.end(), asks_for_help)) {
            std::cout << help_for(command);
            return 0;
        }
        try {
            return command.run(Arguments(command, {words.begin() + 1, words.end()}));
        } catch (const UsageError &error) {
            throw UsageError(join(error.what(), "; see `kvseq ", command.name, " --help`"));
        }
    }
    throw UsageError("unknown command '" + words[0] + "'; see `kvseq --help`");
}

} // namespace

void check(kvseq_status status) {
    if (status != KVSEQ_OK) {
        throw Error(status, kvseq_last_error());
    }
}

void catch_interrupts() {
    struct sigaction action{};
    action.sa_handler = [](int signal) { caught_signal = signal; };
    action.sa_flags = static_cast<int>(SA_RESETHAND); // and no SA_RESTART: a wait for input ends too
    caught_signal = 0;
    sigaction(SIGINT, &action, nullptr);
    sigaction(SIGTERM, &action, nullptr);
}

int interrupted() { return caught_signal; }

} // namespace kvseq::cli

int main(int argc, char **argv) { // NOLINT(bugprone-exception-escape): only if reporting an error fails
    using namespace kvseq;
    // A closed pipe or a file size limit is an error to report, and no reason to lose a prefill.
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
    try {
        const int status = cli::dispatch({argv + 1, argv + argc});
        if (!std::cout.flush()) {
            fail(KVSEQ_ERR_IO, "cannot write to standard output");
        }
        return status;
    } catch (const std::exception &error) {
        std::cerr << "kvseq: " << printable(error.what()) << "\n";
        const bool cancelled = cli::interrupted() != 0;
        return dynamic_cast<const cli::UsageError *>(&error) ? 2 : cancelled ? cli::kInterrupted : 1;
    }
}
