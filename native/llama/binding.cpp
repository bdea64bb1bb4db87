#include "llama/binding.h"

#include "llama/abi_check.h"
#include "llama/locate.h"
#include "model/ggml_log.h"

#include <atomic>
#include <dlfcn.h>
#include <mutex>

namespace kvseq {
namespace {

std::mutex binding_mutex; // guards the next two until `is_bound`
LlamaApi bound_api;
bool captures_log = false;
std::atomic<bool> is_bound{false};

// `origin` names the library in errors.
LlamaApi find_functions(void *library, const std::string &origin) {
    const auto find = [&](const char *name) {
        void *symbol = dlsym(library, name);
        if (!symbol) {
            fail_without_libllama(join(origin, " lacks ", name));
        }
        return symbol;
    };
    LlamaApi functions;
#define KVSEQ_BIND(name) functions.name = reinterpret_cast<decltype(functions.name)>(find(#name));
    KVSEQ_LLAMA_FUNCTIONS(KVSEQ_BIND)
    if (dlsym(library, "llama_state_seq_get_range")) {
        KVSEQ_BIND(llama_state_seq_get_range)
        KVSEQ_BIND(llama_state_seq_append_range)
    }
#undef KVSEQ_BIND
    return functions;
}

void bind_library(void *library, const std::string &origin) {
    const LlamaApi functions = find_functions(library, origin);
    require_same_abi(functions, origin);
    if (captures_log) {
        functions.llama_log_set(keep_logged_error, nullptr);
    }
    bound_api = functions;
    is_bound = true;
}

void bind_file(const Path &path) {
    void *library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (!library) {
        fail_without_libllama(join("cannot load llama.cpp: ", dlerror()));
    }
    bind_library(library, path.string());
}

} // namespace

void use_llama(const Path &library) {
    const std::scoped_lock lock(binding_mutex);
    if (!is_bound) {
        bind_file(library);
    }
}

const LlamaApi &libllama() {
    if (is_bound) {
        return bound_api;
    }
    const std::scoped_lock lock(binding_mutex);
    if (is_bound) {
        return bound_api;
    }
    const bool is_in_process = dlsym(RTLD_DEFAULT, "llama_backend_init") != nullptr;
    if (is_in_process) {
        bind_library(RTLD_DEFAULT, "this process's llama.cpp");
    } else {
        bind_file(locate_libllama());
    }
    return bound_api;
}

void capture_llama_log() {
    const std::scoped_lock lock(binding_mutex);
    captures_log = true;
    if (is_bound) {
        bound_api.llama_log_set(keep_logged_error, nullptr);
    }
}

} // namespace kvseq
