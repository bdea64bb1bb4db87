#include "cli/help.h"

#include "cli/flags.h"
#include "cli/python_commands.h"
#include "options/cache_types.h"

#include <iomanip>
#include <sstream>

namespace kvseq::cli {
namespace {

// The first column is wide enough for the longest command or flag.
constexpr int kCommandColumnWidth = 12;
constexpr int kFlagColumnWidth = 38;

// Returns, for example, "-m, --model GGUF".
std::string synopsis(const Flag &flag) {
    std::string long_form = "--" + flag.name + " " + flag.value_name;
    if (flag.short_form.empty()) {
        return long_form;
    }
    return flag.short_form + ", " + long_form;
}

std::string list_cache_types() {
    std::string names;
    for (int32_t type = 0; type < GGML_TYPE_COUNT; ++type) {
        if (!is_cache_type(type)) {
            continue;
        }
        if (!names.empty()) {
            names += ", ";
        }
        names += cache_type_name(type);
    }
    return names;
}

} // namespace

std::string general_help() {
    std::ostringstream out;
    out << "usage: kvseq COMMAND [flags]\n\n";
    out << "A compressed KV cache for llama.cpp: never prefill twice.\n\n";
    for (const PythonCommand &command : python_commands()) {
        out << "  " << std::left << std::setw(kCommandColumnWidth) << command.name << command.summary << "\n";
    }
    for (const Command &command : all_commands()) {
        out << "  " << std::left << std::setw(kCommandColumnWidth) << command.name << command.summary << "\n";
    }
    out << "\n`kvseq COMMAND --help` lists a command's flags, and `kvseq --version` gives the version.\n";
    return out.str();
}

std::string command_help(const Command &command) {
    std::ostringstream out;
    out << "usage: kvseq " << command.name << " " << command.usage << "\n\n";
    out << command.summary << "\n\n";
    for (const Flag &flag : all_flags()) {
        if (command.flags.contains(flag)) {
            out << "  " << std::left << std::setw(kFlagColumnWidth) << synopsis(flag) << flag.help << "\n";
        }
    }
    if (command.flags.contains(flag_named("cache-type-k"))) {
        out << "\nThe cache types are " << list_cache_types() << ".\n";
    }
    return out.str();
}

} // namespace kvseq::cli
