#include "cli/downloads.h"

#include <algorithm>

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

// Those of the main branch first. Leaves out projectors, and all but the first part of a split model.
std::vector<Path> models_in(const Path &repository) {
    const Path reference = repository / "refs/main";
    std::string commit = is_present(reference) ? InputFile(reference).read_all().view().text() : "";
    commit.erase(std::min(commit.find_first_of("\r\n "), commit.size()));
    std::vector<Path> models;
    std::error_code absent;
    for (const auto &entry : std::filesystem::recursive_directory_iterator(repository / "snapshots", absent)) {
        const std::string name = lower(entry.path().filename().string());
        const bool later_part = name.find("-of-0") != std::string::npos && name.find("-00001-of-") == std::string::npos;
        if (entry.path().extension() == ".gguf" && name.find("mmproj") == std::string::npos && !later_part) {
            models.push_back(entry.path());
        }
    }
    std::sort(models.begin(), models.end());
    std::stable_partition(models.begin(), models.end(), [&](const Path &path) {
        return path.string().find("/" + commit + "/") != std::string::npos;
    });
    return models;
}

bool has_tag(const Path &model, const std::string &tag) {
    const std::string name = "-" + lower(model.filename().string());
    for (size_t at = name.find(tag, 1); at != std::string::npos; at = name.find(tag, at + 1)) {
        if (std::strchr("-._", name[at - 1]) && std::strchr("-.", name[at + tag.size()])) {
            return true;
        }
    }
    return false;
}

} // namespace

Path find_downloaded(const std::string &name) {
    const size_t slash = name.find('/'), colon = std::min(name.find(':'), name.size());
    if (slash == 0 || slash >= colon || name.find('/', slash + 1) != std::string::npos) {
        fail(KVSEQ_ERR_ARGUMENT, "-hf takes USER/REPO[:QUANT], not '", name, "'");
    }
    const std::string tag = lower(name.substr(std::min(colon + 1, name.size())));
    const std::vector<Path> models = models_in(
        hub_folder() / join("models--", name.substr(0, slash), "--", name.substr(slash + 1, colon - slash - 1)));
    for (const std::string &wanted : tag.empty() ? std::vector<std::string>{"q4_k_m", "q8_0"} : std::vector{tag}) {
        for (const Path &model : models) {
            if (has_tag(model, wanted)) {
                return model;
            }
        }
    }
    if (!tag.empty() || models.empty()) {
        fail(KVSEQ_ERR_MODEL, name, " is not in llama.cpp's download cache, ", hub_folder().string(),
             "; fetch it once with llama-cli -hf");
    }
    return models[0];
}

} // namespace kvseq::cli
