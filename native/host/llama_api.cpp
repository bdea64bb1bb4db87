#include "host/llama_api.h"

#include <atomic>
#include <dlfcn.h>
#include <mutex>

namespace kvseq::host {
namespace {

#ifdef __APPLE__
constexpr const char *kLibrary = "libllama.dylib";
#else
constexpr const char *kLibrary = "libllama.so";
#endif

std::mutex binding_mutex;
LlamaApi bound;
std::atomic<bool> is_bound{false};

std::mutex complaint_mutex;
std::string complaint;

void bind(void *library, const std::string &origin) {
    LlamaApi functions;
    const auto find = [&](const char *name) {
        void *symbol = dlsym(library, name);
        if (!symbol) {
            fail(KVSEQ_ERR_LLAMA, origin, " lacks ", name, "; kvseq needs the llama.cpp of llama-cpp-python ",
                 KVSEQ_LLAMA_PIN);
        }
        return symbol;
    };
#define KVSEQ_BIND(name) functions.name = reinterpret_cast<decltype(functions.name)>(find(#name));
    KVSEQ_LLAMA_FUNCTIONS(KVSEQ_BIND)
    if (dlsym(library, "llama_state_seq_get_range")) {
        KVSEQ_BIND(llama_state_seq_get_range) KVSEQ_BIND(llama_state_seq_append_range)
    }
#undef KVSEQ_BIND
    // Structures are passed by value, so another version could crash the process.
    if (const std::string version = functions.llama_version();
        version.substr(0, version.find('-')) != KVSEQ_LLAMA_VERSION) {
        fail(KVSEQ_ERR_LLAMA, origin, " is llama.cpp ", version, ", but kvseq was built for ", KVSEQ_LLAMA_VERSION);
    }
    bound = functions;
    is_bound = true;
}

void bind_file(const Path &path) {
    void *library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (!library) {
        fail(KVSEQ_ERR_LLAMA, "cannot load llama.cpp: ", dlerror());
    }
    bind(library, path.string());
}

// The folder of the executable or library that this code is in.
Path own_folder() {
    Dl_info self{};
    dladdr(&bound, &self);
    std::error_code ignored;
    const Path name = self.dli_fname ? self.dli_fname : "";
    // For an executable Linux gives argv[0], which need not be a path.
    const bool is_library = name.filename().string().rfind("libkvseq", 0) == 0;
    return std::filesystem::canonical(!is_library && is_present("/proc/self/exe") ? "/proc/self/exe" : name, ignored)
        .parent_path();
}

std::vector<Path> candidate_folders() {
    if (const char *chosen = std::getenv("LLAMA_CPP_LIB_PATH"); chosen && *chosen) {
        return {chosen};
    }
    const Path own = own_folder(), prefix = own.parent_path();
    std::vector<Path> folders{own, prefix / "llama_cpp/lib", prefix / KVSEQ_SITE_PACKAGES / "llama_cpp/lib"};
    std::error_code ignored;
    for (const auto &python : std::filesystem::directory_iterator(prefix / "lib", ignored)) {
        if (python.path().filename().string().rfind("python", 0) == 0) {
            folders.push_back(python.path() / "site-packages/llama_cpp/lib");
        }
    }
    folders.insert(folders.end(), {prefix / "lib", prefix / "lib64", KVSEQ_LLAMA_LIB_DIR});
    return folders;
}

void bind_any() {
    if (dlsym(RTLD_DEFAULT, "llama_backend_init")) {
        bind(RTLD_DEFAULT, "this process's llama.cpp");
        return;
    }
    for (const Path &folder : candidate_folders()) {
        if (!folder.empty() && is_present(folder / kLibrary)) {
            bind_file(folder / kLibrary);
            return;
        }
    }
    fail(KVSEQ_ERR_LLAMA, "cannot find ", kLibrary, ": install llama-cpp-python ", KVSEQ_LLAMA_PIN,
         ", or set LLAMA_CPP_LIB_PATH to its folder");
}

} // namespace

void use_llama(const Path &library) {
    const std::scoped_lock lock(binding_mutex);
    if (!is_bound) {
        bind_file(library);
    }
}

const LlamaApi &api() {
    if (!is_bound) {
        const std::scoped_lock lock(binding_mutex);
        if (!is_bound) {
            bind_any();
        }
    }
    return bound;
}

void capture_llama_log() {
    api().llama_log_set(
        [](ggml_log_level level, const char *text, void *) {
            const std::scoped_lock lock(complaint_mutex);
            if (level == GGML_LOG_LEVEL_ERROR && complaint.empty()) {
                complaint = text;
            }
        },
        nullptr);
}

std::string llama_complaint() {
    const std::scoped_lock lock(complaint_mutex);
    std::string text = std::exchange(complaint, {});
    text.erase(std::min(text.find('\n'), text.size()));
    const size_t colon = text.find(": "); // after the name of llama.cpp's function
    return text.empty() ? "" : ": " + text.substr(colon == std::string::npos ? 0 : colon + 2);
}

} // namespace kvseq::host
