#include "calibrate/common/resources.h"

#include "base/error.h"
#include "options/parse.h"

#include <algorithm>
#include <fstream>
#include <unistd.h>

namespace kvseq::calibrate {
namespace {

// Linux says how much memory could be freed. macOS compresses and swaps instead, so there all of it counts.
uint64_t available_system_memory() {
    std::ifstream meminfo("/proc/meminfo");
    std::string word;
    while (meminfo >> word) {
        uint64_t kilobytes = 0;
        if (word == "MemAvailable:" && meminfo >> kilobytes) {
            return kilobytes * 1024;
        }
    }
    return static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
}

// Returns UINT64_MAX outside a container, or if the container has no limit.
uint64_t container_memory_limit() {
    std::ifstream file("/sys/fs/cgroup/memory.max");
    uint64_t limit = 0;
    if (file >> limit) {
        return limit;
    }
    return UINT64_MAX;
}

std::string size_text(uint64_t bytes) { return format_size(static_cast<double>(bytes)); }

} // namespace

uint64_t available_memory() { return std::min(available_system_memory(), container_memory_limit()); }

void require_free_memory(uint64_t bytes) {
    const uint64_t available = available_memory();
    if (available < bytes) {
        fail(KVSEQ_ERR_MEMORY, "calibrating needs ", size_text(bytes), " of memory, and ", size_text(available),
             " is free; --tokens lowers that");
    }
}

void require_free_disk(uint64_t bytes, const Path &workspace_folder) {
    const uint64_t available = std::filesystem::space(workspace_folder).available;
    if (available < bytes) {
        fail(KVSEQ_ERR_IO, "calibrating needs ", size_text(bytes), " of disk in ",
             workspace_folder.parent_path().string(), ", and ", size_text(available), " is free; --tokens lowers that");
    }
}

} // namespace kvseq::calibrate
