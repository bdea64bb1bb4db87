// The commands: what each is called, which flags it takes, and the function that carries it out.
#pragma once

#include "cli/arguments.h"
#include "cli/flags.h"

#include <string>
#include <vector>

namespace kvseq::cli {

constexpr int kExitSuccess = 0;
constexpr int kExitFailure = 1;
constexpr int kExitUsage = 2;
constexpr int kExitInterrupted = 130; // what a shell reports for a process that SIGINT ended

struct Command {
    std::string name;
    std::string usage; // what follows the name in the help's first line
    std::string summary;
    FlagSet flags;
    int (*execute)(const Arguments &);
};

// Returns the commands in the order in which the help lists them.
const std::vector<Command> &all_commands();

// Each of these returns the exit status, or throws UsageError or Error.
int run_command(const Arguments &arguments);
int chat_command(const Arguments &arguments);
int warm_command(const Arguments &arguments);
int calibrate_command(const Arguments &arguments);
int measure_command(const Arguments &arguments);
int compress_command(const Arguments &arguments);
int decompress_command(const Arguments &arguments);
int inspect_command(const Arguments &arguments);
int cache_command(const Arguments &arguments);

} // namespace kvseq::cli
