// Large arrays that are mapped straight from the kernel. Their pages take no memory until they are touched, and go back
// to the system as soon as the array is freed.
#pragma once

#include "base/bytes.h"

#include <functional>
#include <new>
#include <sys/mman.h>
#include <utility>

#ifdef KVSEQ_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace kvseq {

// An array of fixed size, which can be moved but not copied. No constructor or destructor of T is run.
template <class T> class Buffer {
  public:
    Buffer() = default;

    // Allocates `count` elements, all of whose bytes are zero. Throws std::bad_alloc.
    explicit Buffer(size_t count) : Buffer(count, kNoFile) {}

    // Maps the start of an open file, so that changes reach it.
    Buffer(size_t count, int descriptor) : count_(count) {
        if (count == 0) {
            return;
        }
        const int flags = descriptor == kNoFile ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
        void *pages = mmap(nullptr, mapped_bytes(), PROT_READ | PROT_WRITE, flags, descriptor, 0);
        if (pages == MAP_FAILED) {
            throw std::bad_alloc();
        }
#ifdef MADV_HUGEPAGE
        // With small pages, page faults take a fifth of a restore's time.
        madvise(pages, mapped_bytes(), MADV_HUGEPAGE);
#endif
        data_ = static_cast<T *>(pages);
#ifdef KVSEQ_ASAN
        ASAN_POISON_MEMORY_REGION(data_ + count_, kGuardBytes);
#endif
    }

    Buffer(Buffer &&other) noexcept { *this = std::move(other); }

    Buffer &operator=(Buffer &&other) noexcept {
        std::swap(data_, other.data_);
        std::swap(count_, other.count_);
        return *this;
    }

    ~Buffer() {
        if (data_) {
#ifdef KVSEQ_ASAN
            ASAN_UNPOISON_MEMORY_REGION(data_ + count_, kGuardBytes);
#endif
            munmap(data_, mapped_bytes());
        }
    }

    T *data() const { return data_; }
    size_t size() const { return count_; }
    T &operator[](size_t i) const { return data_[i]; }
    View view() const { return {data_, count_ * sizeof(T)}; }

  private:
    static constexpr int kNoFile = -1;

    // AddressSanitizer does not watch mapped pages by itself, so its builds put a poisoned region after the array.
#ifdef KVSEQ_ASAN
    static constexpr size_t kGuardBytes = 1 << 16;
#else
    static constexpr size_t kGuardBytes = 0;
#endif

    size_t mapped_bytes() const { return count_ * sizeof(T) + kGuardBytes; }

    T *data_ = nullptr;
    size_t count_ = 0;
};

// Returns that many bytes. Wherever one is taken, it may be empty.
using Allocator = std::function<Buffer<uint8_t>(size_t)>;

} // namespace kvseq
