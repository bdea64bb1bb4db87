#include "llama/binding.h"

#include <atomic>
#include <dlfcn.h>
#include <mutex>

namespace kvseq {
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

// Calls a function that returns a structure, and gives nothing if that is larger than this build's. The result's
// memory comes from the caller, so a larger one overruns it: here, into bytes that are watched.
template <class Params> std::optional<Params> defaults_from(Params (*function)()) {
    constexpr uint8_t kUntouched = 0xa5;
    std::vector<uint8_t> memory(sizeof(Params) + 1024, kUntouched);
    uint8_t *volatile place = memory.data(); // so that the compiler knows nothing of its size
    const Params *params = new (place) Params(function());
    const bool fits =
        std::all_of(memory.begin() + sizeof(Params), memory.end(), [](uint8_t byte) { return byte == kUntouched; });
    return fits ? std::optional(*params) : std::nullopt;
}

// A build from between two releases has the last one's name. If it added or dropped a field, the defaults that mean
// "not set" are no longer where this build expects them.
bool has_same_structures(const LlamaApi &functions) {
    const auto context = defaults_from(functions.llama_context_default_params);
    const auto model = defaults_from(functions.llama_model_default_params);
    if (!context || !model) {
        return false;
    }
    const auto is_byte = [](const bool &flag, uint8_t value) { return load<uint8_t>(&flag) == value; };
    const bool has_enums =
        load<int32_t>(&context->rope_scaling_type) == -1 && load<int32_t>(&context->pooling_type) == -1 &&
        load<int32_t>(&context->attention_type) == -1 && load<int32_t>(&context->flash_attn_type) == -1;
    const bool has_rope = context->rope_freq_base == 0 && context->rope_freq_scale == 0 &&
                          context->yarn_ext_factor == -1 && context->yarn_beta_slow == -1 &&
                          context->yarn_orig_ctx == 0;
    const bool has_types = !context->cb_eval && load<int32_t>(&context->type_k) == GGML_TYPE_F16 &&
                           load<int32_t>(&context->type_v) == GGML_TYPE_F16;
    const bool has_flags = is_byte(context->embeddings, 0) && is_byte(context->offload_kqv, 1) &&
                           is_byte(context->swa_full, 1) && is_byte(context->kv_unified, 0) && !context->ctx_other;
    const bool has_model = model->n_gpu_layers == -1 && load<int32_t>(&model->split_mode) == LLAMA_SPLIT_MODE_LAYER &&
                           !model->kv_overrides && is_byte(model->vocab_only, 0) && is_byte(model->use_extra_bufts, 1);
    return has_enums && has_rope && has_types && has_flags && has_model;
}

void bind_symbols(void *library, const std::string &origin) {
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
    if (!has_same_structures(functions)) {
        fail(KVSEQ_ERR_LLAMA, origin, " is another build of llama.cpp ", KVSEQ_LLAMA_VERSION,
             ": its llama_context_params or llama_model_params differ from those that kvseq was built for");
    }
    bound = functions;
    is_bound = true;
}

void bind_file(const Path &path) {
    void *library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (!library) {
        fail(KVSEQ_ERR_LLAMA, "cannot load llama.cpp: ", dlerror());
    }
    bind_symbols(library, path.string());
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
        bind_symbols(RTLD_DEFAULT, "this process's llama.cpp");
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

const LlamaApi &libllama() {
    if (!is_bound) {
        const std::scoped_lock lock(binding_mutex);
        if (!is_bound) {
            bind_any();
        }
    }
    return bound;
}

void capture_llama_log() {
    libllama().llama_log_set(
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

} // namespace kvseq
