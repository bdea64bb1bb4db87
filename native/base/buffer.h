// Large zeroed arrays straight from the kernel: pages cost nothing until touched, and go back when freed.
#pragma once

#include "base/bytes.h"

#include <new>
#include <sys/mman.h>
#include <utility>

#ifdef KVSEQ_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace kvseq {

template <class T> class Buffer {
  public:
    Buffer() = default;

    explicit Buffer(size_t count) : count_(count) {
        if (count == 0) {
            return;
        }
        void *pages = mmap(nullptr, mapped(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pages == MAP_FAILED) {
            throw std::bad_alloc();
        }
#ifdef MADV_HUGEPAGE
        madvise(pages, mapped(), MADV_HUGEPAGE); // page faults otherwise cost a fifth of a restore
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
            munmap(data_, mapped());
        }
    }

    T *data() const { return data_; }
    size_t size() const { return count_; }
    T &operator[](size_t i) const { return data_[i]; }
    View view() const { return {data_, count_ * sizeof(T)}; }

  private:
#ifdef KVSEQ_ASAN
    static constexpr size_t kGuardBytes = 1 << 16; // AddressSanitizer does not watch mapped pages by itself
#else
    static constexpr size_t kGuardBytes = 0;
#endif

    size_t mapped() const { return count_ * sizeof(T) + kGuardBytes; }

    T *data_ = nullptr;
    size_t count_ = 0;
};

} // namespace kvseq
