#include "calibrate/resources.h"

#include "options/parse.h"
#include "options/settings.h"

#include <fstream>
#include <unistd.h>

namespace kvseq::calibrate {
namespace {

// Linux says what could be freed. macOS compresses and swaps instead, so there only the total counts.
uint64_t free_memory() {
    uint64_t free = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
    std::ifstream status("/proc/meminfo");
    for (std::string word; status >> word;) {
        if (uint64_t kilobytes = 0; word == "MemAvailable:" && status >> kilobytes) {
            free = kilobytes * 1024;
        }
    }
    uint64_t container = 0;
    return std::ifstream("/sys/fs/cgroup/memory.max") >> container ? std::min(free, container) : free;
}

std::string size(uint64_t bytes) { return format_size(static_cast<double>(bytes)); }

} // namespace

void require_free(uint64_t memory, uint64_t disk, const Path &folder) {
    if (const uint64_t free = free_memory(); free < memory) {
        fail(KVSEQ_ERR_MEMORY, "calibrating needs ", size(memory), " of memory, and ", size(free),
             " is free; --tokens lowers that");
    }
    if (const uint64_t free = std::filesystem::space(folder).available; free < disk) {
        fail(KVSEQ_ERR_IO, "calibrating needs ", size(disk), " of disk in ", folder.parent_path().string(), ", and ",
             size(free), " is free; --tokens lowers that");
    }
}

} // namespace kvseq::calibrate
