#include "cli/mapped_output.h"

#include "base/error.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace kvseq::cli {

MappedOutput::~MappedOutput() {
    if (descriptor_ >= 0) {
        close(descriptor_);
    }
}

Buffer<uint8_t> MappedOutput::allocate(size_t size) {
#ifdef O_TMPFILE
    const Path folder = std::filesystem::absolute(path_).parent_path();
    descriptor_ = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
    // The blocks are reserved first, since a full disk would otherwise be a SIGBUS.
    is_mapped_ = descriptor_ >= 0 && fallocate(descriptor_, /*mode=*/0, /*offset=*/0, static_cast<off_t>(size)) == 0;
#endif
    return is_mapped_ ? Buffer<uint8_t>(size, descriptor_) : Buffer<uint8_t>(size);
}

bool MappedOutput::commit() {
    // A link cannot replace a file, so it gets a temporary name first.
    const Path temporary = temporary_name_for(path_);
    const std::string unnamed = join("/proc/self/fd/", descriptor_);
    if (!is_mapped_ || linkat(AT_FDCWD, unnamed.c_str(), AT_FDCWD, temporary.c_str(), AT_SYMLINK_FOLLOW) != 0) {
        return false;
    }
    if (rename(temporary.c_str(), path_.c_str()) != 0) {
        unlink(temporary.c_str());
        return false;
    }
    return true;
}

} // namespace kvseq::cli
