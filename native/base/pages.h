// Frees the pages of an input while its output grows, so that the two are never both in memory in full.
#pragma once

#include "base/bytes.h"

#include <cstdint>
#include <functional>
#include <new>
#include <sys/mman.h>
#include <unistd.h>

namespace kvseq {

// A callback that is told which parts of an input will not be read again. The parts may overlap. It may be empty.
using ReleaseInput = std::function<void(View)>;

// Frees the pages that lie wholly within `part`, which must be inside a Buffer. Reading them afterwards is a
// segmentation fault.
inline void release_pages(View part) {
    const auto page_bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    const auto address = reinterpret_cast<uintptr_t>(part.data);
    const size_t first_page_offset = round_up(address, page_bytes) - address;
    if (part.size < first_page_offset + page_bytes) {
        return;
    }
    void *first_page = const_cast<uint8_t *>(part.data) + first_page_offset;
    const size_t n_pages = (part.size - first_page_offset) / page_bytes;
    // Mapping over the pages frees them at once, which madvise() does not do on macOS.
    if (mmap(first_page, n_pages * page_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
        MAP_FAILED) {
        throw std::bad_alloc();
    }
}

} // namespace kvseq
