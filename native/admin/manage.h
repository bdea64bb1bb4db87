// The actions of `kvseq cache`: kvseq_manage(). Each returns a report, which docs/cli.md describes.
#pragma once

#include "base/json.h"
#include "engine/tokenizer.h"
#include "options/settings.h"

namespace kvseq {

struct ManageRequest {
    std::string action;
    // Some actions name an entry, by one of these two.
    std::optional<std::string> id;
    std::optional<std::string> prompt;
};

// What the actions need from the layers that use libllama.
struct ManageHooks {
    // Called only for a prompt.
    TokenizerLoader load_tokenizer;
    // An unfinished calibration's files may hold the user's text, so "purge" removes them too.
    std::function<void(const Path &profiles_folder)> discard_calibration_files;
};

Json manage(const Settings &settings, ManageRequest request, const ManageHooks &hooks);

} // namespace kvseq
