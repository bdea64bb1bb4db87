// Lets a state be decoded straight into its file. Writing it from memory would take a copy, on one thread, and twice
// the fresh pages.
#pragma once

#include "base/buffer.h"
#include "base/files.h"

namespace kvseq::cli {

// The file has no name until it is whole, so a failure or a kill leaves nothing behind. Only Linux has such files, and
// only on local disks.
class MappedOutput {
  public:
    explicit MappedOutput(Path path) : path_(std::move(path)) {}
    ~MappedOutput();
    MappedOutput(const MappedOutput &) = delete;
    MappedOutput &operator=(const MappedOutput &) = delete;

    // An Allocator, for one call. Where it cannot make the file, it returns ordinary memory.
    Buffer<uint8_t> allocate(size_t size);
    // Puts the file in the path's place. Returns false if it cannot, and the caller must then write the bytes.
    bool commit();

  private:
    Path path_;
    int descriptor_ = -1;
    bool is_mapped_ = false;
};

} // namespace kvseq::cli
