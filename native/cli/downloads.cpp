#include "cli/downloads.h"

#include <algorithm>
#include <optional>

namespace kvseq::cli {
namespace {

// The same places, in the same order, as llama.cpp.
Path hub_folder() {
    for (const auto &[variable, below] : {std::pair{"LLAMA_CACHE", ""},
                                          {"HF_HUB_CACHE", ""},
                                          {"HUGGINGFACE_HUB_CACHE", ""},
                                          {"HF_HOME", "hub"},
                                          {"XDG_CACHE_HOME", "huggingface/hub"},
                                          {"HOME", ".cache/huggingface/hub"}}) {
        if (const char *value = std::getenv(variable); value && *value) {
            return Path(value) / below;
        }
    }
    return {};
}

std::string lower(std::string text) {
    std::transform(text.begin(), text.end(), text.begin(), [](unsigned char c) { return std::tolower(c); });
    return text;
}

// Repositories keep projectors, draft heads and importance matrices beside a model. As in llama.cpp, case counts:
// a model's own name may have "MTP-".
bool is_side_file(const std::string &name) {
    const auto words = {"mmproj", "imatrix", "mtp-", "dflash-", "dspark-", "eagle3-"};
    return std::any_of(words.begin(), words.end(),
                       [&](const char *word) { return name.find(word) != std::string::npos; });
}

// Whether a name ends as NAME-00002-of-00003 does.
bool is_later_part(const std::string &stem) {
    const std::string pattern = "-#####-of-#####";
    const std::string ending = lower(stem.substr(stem.size() - std::min(stem.size(), pattern.size())));
    const auto fits = [](char wanted, char c) { return wanted == '#' ? c >= '0' && c <= '9' : c == wanted; };
    return std::equal(pattern.begin(), pattern.end(), ending.begin(), ending.end(), fits) &&
           ending.compare(0, 6, "-00001") != 0;
}

std::vector<Path> sorted_entries(const Path &folder) {
    std::error_code absent;
    std::vector<Path> entries(std::filesystem::directory_iterator(folder, absent), {});
    std::sort(entries.begin(), entries.end());
    return entries;
}

// That of the main branch, then those of other branches, then any that are left from earlier downloads.
std::vector<Path> snapshots_in(const Path &repository) {
    std::vector<Path> references = sorted_entries(repository / "refs");
    std::stable_partition(references.begin(), references.end(),
                          [](const Path &reference) { return reference.filename() == "main"; });
    std::vector<Path> snapshots = sorted_entries(repository / "snapshots");
    auto others = snapshots.begin();
    for (const Path &reference : references) {
        if (std::error_code absent; std::filesystem::is_regular_file(reference, absent)) {
            std::string commit = InputFile(reference).read_all().view().text();
            commit.erase(std::min(commit.find_first_of("\r\n "), commit.size()));
            others = std::stable_partition(others, snapshots.end(),
                                           [&](const Path &snapshot) { return snapshot.filename() == commit; });
        }
    }
    return snapshots;
}

// Relative to the snapshot. A link to a blob that is gone does not count.
std::vector<Path> models_in(const Path &snapshot) {
    std::vector<Path> models;
    std::error_code absent;
    for (const auto &entry : std::filesystem::recursive_directory_iterator(snapshot, absent)) {
        const Path &path = entry.path();
        if (path.extension() == ".gguf" && entry.is_regular_file(absent) && !is_side_file(path.filename().string()) &&
            !is_later_part(path.stem().string())) {
            models.push_back(path.lexically_relative(snapshot));
        }
    }
    std::sort(models.begin(), models.end());
    return models;
}

// A tag is a whole word: F16 is not in BF16, nor Q4_0 in Q4_0_4_4 or IQ4_0.
bool has_tag(const Path &model, const std::string &tag) {
    const std::string name = "/" + lower(model.string());
    for (size_t at = name.find(tag, 1); at != std::string::npos; at = name.find(tag, at + 1)) {
        const char before = name[at - 1], after = name[at + tag.size()];
        if ((before == '-' || before == '.' || before == '/') && (after == '-' || after == '.')) {
            return true;
        }
    }
    return false;
}

std::optional<Path> choose_model(const std::vector<Path> &models, const std::string &tag) {
    for (const std::string &wanted : tag.empty() ? std::vector<std::string>{"q4_k_m", "q8_0"} : std::vector{tag}) {
        for (const Path &model : models) {
            if (has_tag(model, wanted)) {
                return model;
            }
        }
    }
    return tag.empty() && !models.empty() ? std::optional(models[0]) : std::nullopt;
}

} // namespace

Path find_downloaded(const std::string &name) {
    const size_t slash = name.find('/'), colon = std::min(name.find(':'), name.size());
    if (slash == 0 || slash >= colon || name.find('/', slash + 1) != std::string::npos) {
        fail(KVSEQ_ERR_ARGUMENT, "-hf takes USER/REPO[:QUANT], not '", name, "'");
    }
    const std::string tag = lower(name.substr(std::min(colon + 1, name.size())));
    const Path repository =
        hub_folder() / join("models--", name.substr(0, slash), "--", name.substr(slash + 1, colon - slash - 1));
    for (const Path &snapshot : snapshots_in(repository)) {
        if (const auto model = choose_model(models_in(snapshot), tag)) {
            return snapshot / *model;
        }
    }
    fail(KVSEQ_ERR_MODEL, name, " is not in llama.cpp's download cache, ", hub_folder().string(),
         "; fetch it once with llama-cli -hf");
}

} // namespace kvseq::cli
