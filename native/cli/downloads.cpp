#include "cli/downloads.h"

#include "base/error.h"
#include "options/parse.h"

#include <algorithm>
#include <cctype>
#include <filesystem>
#include <optional>
#include <vector>

namespace kvseq::cli {
namespace {

std::string to_lower(std::string text) {
    for (char &letter : text) {
        letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    }
    return text;
}

// The parts of USER/REPO[:QUANT].
struct HubModelName {
    std::string user;
    std::string repository;
    std::string quantization; // in lower case; may be empty
};

HubModelName parse_hub_model_name(const std::string &text) {
    const size_t slash = text.find('/');
    const size_t colon = std::min(text.find(':'), text.size());
    const bool has_user = slash > 0 && slash < colon;
    if (!has_user || text.find('/', slash + 1) != std::string::npos) {
        fail(KVSEQ_ERR_ARGUMENT, "-hf takes USER/REPO[:QUANT], not '", text, "'");
    }
    HubModelName name;
    name.user = text.substr(0, slash);
    name.repository = text.substr(slash + 1, colon - slash - 1);
    if (colon < text.size()) {
        name.quantization = to_lower(text.substr(colon + 1));
    }
    return name;
}

// ---- Folders ----

// Looks in the same places as llama.cpp, in the same order.
Path hub_folder() {
    struct Location {
        const char *variable;
        const char *subfolder;
    };
    constexpr Location kLocations[] = {
        {"LLAMA_CACHE", ""},
        {"HF_HUB_CACHE", ""},
        {"HUGGINGFACE_HUB_CACHE", ""},
        {"HF_HOME", "hub"},
        {"XDG_CACHE_HOME", "huggingface/hub"},
        {"HOME", ".cache/huggingface/hub"},
    };
    for (const Location &location : kLocations) {
        const Path folder = environment(location.variable);
        if (!folder.empty()) {
            return folder / location.subfolder;
        }
    }
    return {};
}

// Returns no entries if the folder cannot be opened.
std::vector<Path> sorted_entries(const Path &folder) {
    std::vector<Path> entries;
    std::error_code ignored;
    for (const auto &entry : std::filesystem::directory_iterator(folder, ignored)) {
        entries.push_back(entry.path());
    }
    std::sort(entries.begin(), entries.end());
    return entries;
}

// Returns the commit that each of a repository's branches is at, with the main branch's first.
std::vector<std::string> branch_commits(const Path &repository) {
    std::vector<Path> refs = sorted_entries(repository / "refs");
    std::stable_partition(refs.begin(), refs.end(), [](const Path &ref) { return ref.filename() == "main"; });

    std::vector<std::string> commits;
    for (const Path &ref : refs) {
        std::error_code ignored;
        if (std::filesystem::is_regular_file(ref, ignored)) {
            const std::string content = InputFile(ref).read_all().view().text();
            commits.push_back(content.substr(0, content.find_first_of("\r\n ")));
        }
    }
    return commits;
}

// Returns the main branch's snapshot, then those of other branches, and then any that earlier downloads left behind.
std::vector<Path> snapshots_by_preference(const Path &repository) {
    std::vector<Path> snapshots = sorted_entries(repository / "snapshots");
    auto first_unplaced = snapshots.begin();
    for (const std::string &commit : branch_commits(repository)) {
        const auto is_of_commit = [&](const Path &snapshot) { return snapshot.filename() == commit; };
        first_unplaced = std::stable_partition(first_unplaced, snapshots.end(), is_of_commit);
    }
    return snapshots;
}

// ---- Files ----

// Repositories keep projectors, importance matrices and draft heads beside a model. As in llama.cpp, case matters,
// because a model's own name may contain "MTP-".
bool is_companion_file(const std::string &file_name) {
    const auto words = {"mmproj", "imatrix", "mtp-", "dflash-", "dspark-", "eagle3-"};
    const auto is_in_name = [&](const char *word) { return file_name.find(word) != std::string::npos; };
    return std::any_of(words.begin(), words.end(), is_in_name);
}

// Returns whether a file is a part of a split model other than the first, such as NAME-00002-of-00003.gguf.
bool is_later_split(const std::string &stem) {
    const std::string pattern = "-#####-of-#####"; // Each # stands for a digit.
    if (stem.size() < pattern.size()) {
        return false;
    }
    const std::string ending = to_lower(stem.substr(stem.size() - pattern.size()));
    const auto matches = [](char expected, char actual) {
        if (expected == '#') {
            return actual >= '0' && actual <= '9';
        }
        return actual == expected;
    };
    const bool is_split = std::equal(pattern.begin(), pattern.end(), ending.begin(), matches);
    const bool is_first = ending.find("-00001-of-") != std::string::npos;
    return is_split && !is_first;
}

// Returns the sorted paths of a snapshot's models, relative to the snapshot.
std::vector<Path> models_in(const Path &snapshot) {
    std::vector<Path> models;
    std::error_code ignored;
    for (const auto &entry : std::filesystem::recursive_directory_iterator(snapshot, ignored)) {
        const Path &path = entry.path();
        // An entry is a link to a blob, which may be gone.
        const bool is_gguf = path.extension() == ".gguf" && entry.is_regular_file(ignored);
        if (is_gguf && !is_companion_file(path.filename().string()) && !is_later_split(path.stem().string())) {
            models.push_back(path.lexically_relative(snapshot));
        }
    }
    std::sort(models.begin(), models.end());
    return models;
}

// The quantization must be a whole word of the path: F16 is not in BF16, and Q4_0 is not in Q4_0_4_4 or IQ4_0.
bool has_quantization(const Path &model, const std::string &quantization) {
    const std::string path = "/" + to_lower(model.string());
    size_t position = path.find(quantization, 1);
    while (position != std::string::npos) {
        const char before = path[position - 1];
        const char after = path[position + quantization.size()];
        const bool starts_word = before == '-' || before == '.' || before == '/';
        const bool ends_word = after == '-' || after == '.';
        if (starts_word && ends_word) {
            return true;
        }
        position = path.find(quantization, position + 1);
    }
    return false;
}

std::optional<Path> find_quantization(const std::vector<Path> &models, const std::string &quantization) {
    for (const Path &model : models) {
        if (has_quantization(model, quantization)) {
            return model;
        }
    }
    return std::nullopt;
}

// If no quantization is asked for, this prefers Q4_K_M, then Q8_0, and then the first model.
std::optional<Path> choose_model(const std::vector<Path> &models, const std::string &quantization) {
    if (!quantization.empty()) {
        return find_quantization(models, quantization);
    }
    for (const char *preferred : {"q4_k_m", "q8_0"}) {
        std::optional<Path> model = find_quantization(models, preferred);
        if (model) {
            return model;
        }
    }
    if (models.empty()) {
        return std::nullopt;
    }
    return models.front();
}

} // namespace

Path find_downloaded_model(const std::string &name) {
    const HubModelName parsed = parse_hub_model_name(name);
    const Path repository = hub_folder() / join("models--", parsed.user, "--", parsed.repository);
    for (const Path &snapshot : snapshots_by_preference(repository)) {
        const std::optional<Path> model = choose_model(models_in(snapshot), parsed.quantization);
        if (model) {
            return snapshot / *model;
        }
    }
    fail(KVSEQ_ERR_MODEL, name, " is not in llama.cpp's download cache, ", hub_folder().string(),
         "; fetch it once with llama-cli -hf");
}

} // namespace kvseq::cli
