#include "cli/commands.h"

namespace kvseq::cli {

const std::vector<Command> &all_commands() {
    using Group = FlagGroup;

    // The lines of each command are: name and usage, summary, groups of flags, further flags, and function.
    // clang-format off
    static const std::vector<Command> commands = {
        {"run", "-m MODEL (-p TEXT | -f FILE) [flags]",
         "Complete a prompt, restoring as much of it as the cache holds.",
         {{Group::model, Group::prompt, Group::cache, Group::context, Group::variant, Group::sampling, Group::drafting},
          {"predictor", "reuse-edits", "no-cache", "json"}},
         run_command},

        {"chat", "-m MODEL [--name NAME] [flags]",
         "Chat with a model. A named conversation resumes from the cache.",
         {{Group::model, Group::cache, Group::context, Group::variant, Group::sampling, Group::drafting},
          {"predictor", "reuse-edits", "name", "system-prompt", "reasoning", "chat-template-kwargs"}},
         chat_command},

        {"warm", "-m MODEL (-p TEXT | -f FILE | -f REQUEST.json | -sys TEXT) [--pin] [flags]",
         "Prefill a prompt, a chat request or a system prompt, and store it; with --shared, publish it too.",
         {{Group::model, Group::prompt, Group::request, Group::cache, Group::context, Group::variant},
          {"model-draft", "predictor", "pin", "no-deltas", "publish-profile", "json"}},
         warm_command},

        {"calibrate", "-m MODEL [--text FILE...] [flags]",
         "Fit the compression to a model, which makes its entries about five times smaller.",
         {{Group::model, Group::context, Group::variant},
          {"model-draft", "text", "tokens", "text-seed", "profile", "json"}},
         calibrate_command},

        {"measure", "-m MODEL -f FILE [flags]",
         "Measure size, accuracy and restore time on your own text.",
         {{Group::model, Group::context, Group::variant, Group::predictor},
          {"model-draft", "file", "tokens", "kl", "profile", "json"}},
         measure_command},

        {"compress", "STATE -m MODEL -o OUT.kvsq [flags]",
         "Compress a state file that llama.cpp saved.",
         {{Group::model, Group::variant, Group::predictor},
          {"model-draft", "n-gpu-layers", "flash-attn", "output", "level", "kl", "profile"}},
         compress_command},

        {"decompress", "IN.kvsq -m MODEL -o STATE [flags]",
         "Turn a .kvsq file back into a state file that llama.cpp can load.",
         {{Group::model, Group::variant},
          {"model-draft", "n-gpu-layers", "flash-attn", "output", "profile"}},
         decompress_command},

        {"inspect", "IN.kvsq [--json]",
         "Check and describe a .kvsq file.",
         {{},
          {"json"}},
         inspect_command},

        {"cache", "stats|list|verify|purge [flags]\n"
                  "       kvseq cache log [-n N] [flags]\n"
                  "       kvseq cache compact [-m MODEL] [flags]\n"
                  "       kvseq cache why|pull -m MODEL PROMPT [flags]\n"
                  "       kvseq cache pin|unpin|remove|push (ID | -m MODEL PROMPT) [flags]\n"
                  "       where PROMPT is -p TEXT, -f FILE, -f REQUEST.json or -sys TEXT",
         "List, check, compress, remove and share what is stored, or ask why a prompt missed.",
         {{Group::model, Group::prompt, Group::request, Group::cache, Group::context, Group::variant},
          {"count", "publish-profile", "json"}},
         cache_command},
    };
    // clang-format on
    return commands;
}

} // namespace kvseq::cli
