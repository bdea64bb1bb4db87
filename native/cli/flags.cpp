#include "cli/flags.h"

#include "base/error.h"

#include <algorithm>

namespace kvseq::cli {

const std::vector<Flag> &all_flags() {
    using Group = FlagGroup;
    constexpr FlagReader kLibrary = FlagReader::library;
    constexpr FlagReader kCommand = FlagReader::command;

    // The columns are: group, reader, name, short form, name of the value, and help.
    // clang-format off
    static const std::vector<Flag> flags = {
        {Group::model, kLibrary, "model", "-m", "GGUF",
         "the model's file"},
        {Group::model, kCommand, "hf-repo", "-hf", "USER/REPO[:QUANT]",
         "a model that llama.cpp has already downloaded, in place of -m"},
        {Group::model, kLibrary, "threads", "-t", "N",
         "how many threads to use (default: one for each performance core)"},
        {Group::model, kCommand, "dir", "", "DIR",
         "the cache's folder (default: $KVSEQ_DIR, or else one in your system's cache folder)"},
        {Group::model, kLibrary, "max-size", "", "SIZE",
         "the cache's size limit, such as 500M or 20G (default: $KVSEQ_MAX_SIZE, or else up to 20 GiB)"},

        {Group::prompt, kCommand, "prompt", "-p", "TEXT",
         "the prompt"},
        {Group::prompt, kCommand, "file", "-f", "FILE",
         "read the text from a file, or from standard input if FILE is -"},
        {Group::prompt, kCommand, "binary-file", "-bf", "FILE",
         "like -f, but keep the bytes as they are (-f turns CRLF into LF)"},

        {Group::request, kCommand, "system-prompt", "-sys", "TEXT",
         "a chat's system prompt"},
        {Group::request, kCommand, "system-prompt-file", "-sysf", "FILE",
         "read the system prompt from a file"},
        {Group::request, kCommand, "chat-template", "", "JINJA",
         "a chat template, in place of the model's"},
        {Group::request, kCommand, "chat-template-file", "", "FILE",
         "read that template from a file"},
        {Group::request, kCommand, "reasoning", "-rea", "on|off|auto",
         "whether the model thinks before it answers, if its chat template allows a choice (default: auto)"},
        {Group::request, kCommand, "chat-template-kwargs", "", "JSON",
         "further variables for the chat template, as a JSON object"},
        {Group::request, kCommand, "jinja", "", "",
         "render the template with Jinja, which is the default"},
        {Group::request, kCommand, "no-jinja", "", "",
         "render with llama.cpp's built-in templates"},
        {Group::request, kCommand, "no-prefill-assistant", "", "",
         "take an assistant's message at the end as complete, and not as the start of the answer"},

        {Group::cache, kLibrary, "level", "", "LEVEL",
         "how much to compress: lossless, high (default), compact or replay"},
        {Group::cache, kLibrary, "hot-size", "", "SIZE",
         "how much new KV stays uncompressed; 0 for none (default: $KVSEQ_HOT_SIZE, or else a quarter of the limit)"},
        {Group::cache, kLibrary, "auto-calibrate", "", "on|off|all",
         "whether to calibrate on stored prompts; all includes those with a namespace (default: on)"},
        {Group::cache, kLibrary, "namespace", "", "NAME",
         "keep these entries apart from those of other namespaces"},
        {Group::cache, kLibrary, "deltas", "", "",
         "store a near-duplicate prompt as its difference from another; smaller, but less accurate"},
        {Group::cache, kLibrary, "shared", "", "DIR",
         "also restore from this shared store; only `warm` and `cache push` write to it"},
        {Group::cache, kLibrary, "shared-timeout", "", "SECONDS",
         "how long to wait for the shared store (default: 10, or 3600 to push or pull)"},

        {Group::context, kLibrary, "ctx-size", "-c", "N",
         "context size in tokens (default: as many as are needed)"},
        {Group::context, kLibrary, "n-gpu-layers", "-ngl", "N",
         "layers on the GPU (default: all); if given and not 0, compression runs there too"},
        {Group::context, kLibrary, "flash-attn", "-fa", "on|off|auto",
         "whether to use flash attention (default: auto)"},
        {Group::context, kLibrary, "cache-type-k", "-ctk", "TYPE",
         "the cache type of the keys in memory (default: f16)"},
        {Group::context, kLibrary, "cache-type-v", "-ctv", "TYPE",
         "the cache type of the values in memory (default: f16)"},

        {Group::variant, kLibrary, "lora", "", "FILE",
         "apply a LoRA adapter"},
        {Group::variant, kLibrary, "lora-scaled", "", "FILE:SCALE",
         "apply a LoRA adapter with a scale"},
        {Group::variant, kLibrary, "control-vector", "", "FILE",
         "apply a control vector"},
        {Group::variant, kLibrary, "control-vector-scaled", "", "FILE:SCALE",
         "apply a control vector with a scale"},
        {Group::variant, kLibrary, "override-kv", "", "KEY=TYPE:VALUE",
         "override the model's metadata; TYPE is int, float, bool or str"},
        {Group::variant, kLibrary, "rope-freq-base", "", "X",
         "RoPE base frequency (default: the model's)"},
        {Group::variant, kLibrary, "rope-freq-scale", "", "X",
         "RoPE frequency scale (default: the model's)"},
        {Group::variant, kLibrary, "rope-scale", "", "N",
         "stretch the context N times: a RoPE frequency scale of 1/N"},
        {Group::variant, kLibrary, "rope-scaling", "", "none|linear|yarn",
         "RoPE scaling method (default: the model's)"},
        {Group::variant, kLibrary, "yarn-orig-ctx", "", "N",
         "YaRN: the context size that the model was trained with (default: the model's)"},
        {Group::variant, kLibrary, "yarn-ext-factor", "", "X",
         "YaRN: 0 scales every frequency, and 1 leaves the high ones alone (default: 1 with yarn)"},
        {Group::variant, kLibrary, "yarn-attn-factor", "", "X",
         "YaRN: the factor that scales attention (default: the model's)"},
        {Group::variant, kLibrary, "yarn-beta-fast", "", "X",
         "YaRN: dimensions that rotate more times than this are not scaled (default: the model's)"},
        {Group::variant, kLibrary, "yarn-beta-slow", "", "X",
         "YaRN: dimensions that rotate fewer times than this are fully scaled (default: the model's)"},

        {Group::sampling, kCommand, "predict", "-n", "N",
         "generate at most N tokens (default: -1, until the model stops)"},
        {Group::sampling, kCommand, "temp", "", "T",
         "sampling temperature; 0 always takes the likeliest token (default: 0.8)"},
        {Group::sampling, kCommand, "seed", "-s", "N",
         "the seed for sampling (default: -1, a random one)"},

        {Group::drafting, kLibrary, "model-draft", "-md", "GGUF",
         "a draft model: a smaller model with the same vocabulary"},
        {Group::drafting, kCommand, "spec-type", "", "TYPES",
         "speculative decoding: kvseq-trie (from stored text), draft-simple (default with -md) or none"},

        {Group::none, kLibrary, "reuse-edits", "", "",
         "reuse the stored KV of text that has moved, or that follows an edit; approximate"},

        {Group::predictor, kLibrary, "predictor", "", "NAME",
         "how the codec predicts the KV: linear (default); draft, which needs -md; "
         "or topk, which is slower than prefill and only for compress and measure"},
        {Group::predictor, kLibrary, "top-k", "-k", "K",
         "how many likely next tokens topk evaluates; each costs a whole prefill (default: 4)"},

        {Group::none, kCommand, "output", "-o", "FILE",
         "the file to write, or - for standard output"},
        {Group::none, kLibrary, "kl", "", "X",
         "aim at this next-token KL divergence, in place of a level; needs `kvseq calibrate` first"},
        {Group::none, kLibrary, "profile", "", "FILE",
         "a calibration profile's file, in place of the one in the cache's folder"},
        {Group::none, kLibrary, "text", "", "FILE...",
         "calibrate on these text files of your own"},
        {Group::none, kLibrary, "tokens", "", "N",
         "how many tokens to use (default: 16384 to calibrate, 2048 to measure)"},
        {Group::none, kLibrary, "text-seed", "", "N",
         "the seed for the sample text that the model writes (default: 0)"},
        {Group::none, kCommand, "name", "", "NAME",
         "the conversation to resume or start"},
        {Group::none, kCommand, "count", "-n", "N",
         "how many requests `log` lists (default: 20, or with --json all that it holds)"},
        {Group::none, kCommand, "no-cache", "", "",
         "run without the cache: restore nothing and store nothing"},
        {Group::none, kCommand, "pin", "", "",
         "never evict this prompt to make room"},
        {Group::none, kCommand, "no-deltas", "", "",
         "store the prompt so that it depends on no other, which `cache push` needs"},
        {Group::none, kLibrary, "publish-profile", "", "",
         "allow publishing a profile that was fitted on your stored prompts"},
        {Group::none, kCommand, "json", "", "",
         "print the result as one JSON object"},
    };
    // clang-format on
    return flags;
}

const Flag &flag_named(const std::string &name) {
    for (const Flag &flag : all_flags()) {
        if (flag.name == name) {
            return flag;
        }
    }
    fail(KVSEQ_ERR_INTERNAL, "there is no flag --", name);
}

bool FlagSet::contains(const Flag &flag) const {
    const bool has_group = std::find(groups.begin(), groups.end(), flag.group) != groups.end();
    const bool has_name = std::find(names.begin(), names.end(), flag.name) != names.end();
    return has_group || has_name;
}

} // namespace kvseq::cli
