// Every flag of every command, with its help. A flag that llama.cpp also has is spelled as llama.cpp spells it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace kvseq::cli {

// Flags that commands accept together.
enum class FlagGroup : uint8_t {
    none,     // A command must name the flag itself.
    model,    // The model and the cache's folder.
    prompt,   // The ways to give a prompt.
    request,  // How a chat request is rendered.
    cache,    // How entries are stored and shared.
    context,  // The parameters of a llama_context.
    variant,  // Adapters and overrides that change the model's KV.
    sampling, // How tokens are generated.
    drafting, // Speculative decoding.
    predictor // What the codec predicts from.
};

// Who reads a flag's value.
enum class FlagReader : uint8_t {
    library, // The flag is the option of kvseq.h that has the same name.
    command,
};

struct Flag {
    FlagGroup group;
    FlagReader reader;
    std::string name;       // without the two dashes
    std::string short_form; // with its dash; may be empty
    std::string value_name; // what the help calls the value; empty if the flag takes none
    std::string help;

    bool takes_value() const { return !value_name.empty(); }
    // Returns whether the flag means "on" when no value follows it.
    bool value_is_optional() const { return name == "flash-attn"; }
    // Returns whether the flag takes every word up to the next flag.
    bool takes_many_values() const { return name == "text"; }
};

// The flags that one command accepts.
struct FlagSet {
    std::vector<FlagGroup> groups;
    std::vector<std::string> names; // further flags, outside those groups

    bool contains(const Flag &flag) const;
};

// Returns the flags in the order in which the help lists them.
const std::vector<Flag> &all_flags();

// Returns the flag with that long name, which must exist.
const Flag &flag_named(const std::string &name);

} // namespace kvseq::cli
