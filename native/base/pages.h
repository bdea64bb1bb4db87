// Giving back the pages of an input while its output grows, so that the two are never both in memory in full.
#pragma once

#include "base/bytes.h"

#include <functional>
#include <new>
#include <sys/mman.h>
#include <unistd.h>

namespace kvseq {

// Unless it is empty, this is called with the parts of an input that will not be read again. They may overlap.
using ReleaseInput = std::function<void(View)>;

// Frees the pages that lie wholly within `part`, which must be in a Buffer. Reading them afterwards faults.
inline void release_pages(View part) {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const auto address = reinterpret_cast<uintptr_t>(part.data);
    const size_t skipped = round_up(address, page) - address;
    if (part.size < skipped + page) {
        return;
    }
    // A new mapping frees them at once, which madvise() does not on macOS.
    if (mmap(const_cast<uint8_t *>(part.data) + skipped, (part.size - skipped) / page * page, PROT_NONE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == MAP_FAILED) {
        throw std::bad_alloc();
    }
}

} // namespace kvseq
