// The kvseq program: picks the command, and turns its failure into a message and an exit status.
#include "base/error.h"
#include "base/utf8.h"
#include "cli/commands.h"
#include "cli/help.h"
#include "cli/interrupt.h"
#include "cli/python_commands.h"
#include "llama/binding.h"

#include <algorithm>
#include <csignal>
#include <iostream>

namespace kvseq::cli {
namespace {

bool is_help_flag(const std::string &word) { return word == "--help" || word == "-h"; }

const Command &find_command(const std::string &name) {
    for (const Command &command : all_commands()) {
        if (command.name == name) {
            return command;
        }
    }
    throw UsageError("unknown command '" + name + "'; see `kvseq --help`");
}

int execute_command(const Command &command, const std::vector<std::string> &words) {
    if (std::any_of(words.begin(), words.end(), is_help_flag)) {
        std::cout << command_help(command);
        return kExitSuccess;
    }
    try {
        return command.execute(Arguments(command.flags, words));
    } catch (const UsageError &error) {
        throw UsageError(join(error.what(), "; see `kvseq ", command.name, " --help`"));
    }
}

int dispatch(const std::vector<std::string> &words) {
    if (words.empty()) {
        std::cerr << general_help();
        return kExitUsage;
    }
    const std::string &first = words.front();
    if (first == "help" || is_help_flag(first)) {
        std::cout << general_help();
        return kExitSuccess;
    }
    if (first == "--version") {
        std::cout << "kvseq " << kvseq_version() << "\n";
        return kExitSuccess;
    }
    const std::vector<std::string> flags(words.begin() + 1, words.end());
    for (const PythonCommand &command : python_commands()) {
        if (command.name == first) {
            exec_python_command(command, flags);
        }
    }
    return execute_command(find_command(first), flags);
}

void print_error(const std::exception &error) { std::cerr << "kvseq: " << printable(error.what()) << "\n"; }

} // namespace
} // namespace kvseq::cli

int main(int argc, char **argv) { // NOLINT(bugprone-exception-escape): only if reporting an error fails
    using namespace kvseq::cli;

    // A closed pipe or a file size limit is an error to report, and no reason to lose a prefill.
    std::signal(SIGPIPE, SIG_IGN);
    std::signal(SIGXFSZ, SIG_IGN);
    try {
        kvseq::capture_llama_log();
        const int status = dispatch(std::vector<std::string>(argv + 1, argv + argc));
        if (!std::cout.flush()) {
            kvseq::fail(KVSEQ_ERR_IO, "cannot write to standard output");
        }
        return status;
    } catch (const UsageError &error) {
        print_error(error);
        return kExitUsage;
    } catch (const std::exception &error) {
        print_error(error);
        return is_interrupted() ? kExitInterrupted : kExitFailure;
    }
}
