// The text of `kvseq --help` and `kvseq COMMAND --help`.
#pragma once

#include "cli/commands.h"

#include <string>

namespace kvseq::cli {

std::string general_help();
std::string command_help(const Command &command);

} // namespace kvseq::cli
