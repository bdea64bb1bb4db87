// The commands that are written in Python. pip installs each as a script called kvseq-NAME, beside this program.
#pragma once

#include <string>
#include <vector>

namespace kvseq::cli {

struct PythonCommand {
    std::string name;
    std::string summary;
};

const std::vector<PythonCommand> &python_commands();

// Replaces this process with the command's script, or throws Error.
[[noreturn]] void exec_python_command(const PythonCommand &command, std::vector<std::string> flags);

} // namespace kvseq::cli
