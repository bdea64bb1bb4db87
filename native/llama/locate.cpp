#include "llama/locate.h"

#include "options/parse.h"

#include <dlfcn.h>

namespace kvseq {
namespace {

#ifdef __APPLE__
constexpr const char *kLibraryName = "libllama.dylib";
#else
constexpr const char *kLibraryName = "libllama.so";
#endif

bool name_starts_with(const Path &path, const char *start) { return path.filename().string().rfind(start, 0) == 0; }

std::vector<Path> candidate_folders() {
    if (const std::string chosen = environment("LLAMA_CPP_LIB_PATH"); !chosen.empty()) {
        return {chosen};
    }
    const Path own = own_folder();
    // For the command, this is the prefix that it is installed under. For the library, it is site-packages.
    const Path parent = own.parent_path();
    std::vector<Path> folders{own, parent / "llama_cpp/lib", parent / KVSEQ_SITE_PACKAGES / "llama_cpp/lib"};
    std::error_code ignored;
    for (const auto &entry : std::filesystem::directory_iterator(parent / "lib", ignored)) {
        if (name_starts_with(entry.path(), "python")) {
            folders.push_back(entry.path() / "site-packages/llama_cpp/lib");
        }
    }
    folders.insert(folders.end(), {parent / "lib", parent / "lib64", KVSEQ_LLAMA_LIB_DIR});
    return folders;
}

} // namespace

Path own_folder() {
    Dl_info info{};
    dladdr(kLibraryName, &info); // any address in this binary will do
    Path own = info.dli_fname ? info.dli_fname : "";
    // For an executable, Linux gives argv[0], which need not be a path.
    if (!name_starts_with(own, "libkvseq") && is_present("/proc/self/exe")) {
        own = "/proc/self/exe";
    }
    std::error_code ignored;
    return std::filesystem::canonical(own, ignored).parent_path();
}

void fail_without_libllama(const std::string &cause) {
    fail(KVSEQ_ERR_LLAMA, cause, ". This needs the libllama of llama-cpp-python ", KVSEQ_LLAMA_PIN,
         ": run `pip install llama-cpp-python==", KVSEQ_LLAMA_PIN, "`, or set LLAMA_CPP_LIB_PATH to its folder");
}

Path locate_libllama() {
    for (const Path &folder : candidate_folders()) {
        if (!folder.empty() && is_present(folder / kLibraryName)) {
            return folder / kLibraryName;
        }
    }
    fail_without_libllama(join("cannot find ", kLibraryName));
}

} // namespace kvseq
