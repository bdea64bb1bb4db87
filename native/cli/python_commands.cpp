#include "cli/python_commands.h"

#include "base/error.h"
#include "llama/locate.h"

#include <cerrno>
#include <cstring>
#include <unistd.h>

namespace kvseq::cli {

const std::vector<PythonCommand> &python_commands() {
    static const std::vector<PythonCommand> commands = {
        {"serve", "Run the llama-server that you have, with the cache in front of it."},
        {"doctor", "Say what kvseq finds on this machine, and what it will cache."},
        {"dashboard", "Serve a page that shows the hit rate, the store and recent requests."},
    };
    return commands;
}

void exec_python_command(const PythonCommand &command, std::vector<std::string> flags) {
    std::string script = own_folder() / ("kvseq-" + command.name);
    std::vector<char *> argv{script.data()};
    for (std::string &flag : flags) {
        argv.push_back(flag.data());
    }
    argv.push_back(nullptr);
    execv(script.c_str(), argv.data());
    fail(KVSEQ_ERR_IO, "cannot run ", script, ": ", std::strerror(errno), ". `kvseq ", command.name,
         "` is part of the Python package, which pip installs");
}

} // namespace kvseq::cli
