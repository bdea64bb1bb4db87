#include "base/files.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <ctime>
#include <fcntl.h>
#include <random>
#include <string_view>
#include <sys/file.h>
#include <sys/stat.h>
#include <system_error>
#include <thread>
#include <unistd.h>

namespace kvseq {
namespace {

// A temporary file is named by its final name, this marker, and a unique suffix.
constexpr std::string_view kTemporaryMarker = ".kvseq-tmp-";
// macOS refuses to read or write 2 GiB in one call.
constexpr size_t kMaxBytesPerCall = size_t{1} << 30;
// This is how much a pipe holds on Linux.
constexpr size_t kPipeBytes = size_t{1} << 16;
// FAT has the coarsest timestamps of the common file systems.
constexpr time_t kCoarsestTickSeconds = 2;

constexpr unsigned kReadWriteForOwner = 0600;
constexpr unsigned kReadWriteForAll = 0666;

bool means_missing(int error) { return error == ENOENT || error == ENOTDIR; }

// Throws "cannot <action> <path>: <reason>".
[[noreturn]] void fail_on(const char *action, const Path &path, int error = errno) {
    const std::string reason = std::generic_category().message(error);
    const Fault fault = means_missing(error) ? Fault::missing : Fault::unreadable;
    throw Error(KVSEQ_ERR_IO, join("cannot ", action, " ", path.string(), ": ", reason), fault);
}

int open_or_fail(const Path &path, int flags, const char *action, unsigned mode = kReadWriteForOwner) {
    const int descriptor = open(path.c_str(), flags | O_CLOEXEC, mode);
    if (descriptor < 0) {
        fail_on(action, path);
    }
    return descriptor;
}

[[noreturn]] void close_and_fail(int descriptor, const char *action, const Path &path, int error = errno) {
    close(descriptor);
    fail_on(action, path, error);
}

// Makes a read or write call, and repeats it for as long as signals interrupt it.
template <class Call> ssize_t retry_if_interrupted(const Call &call) {
    ssize_t result = call();
    while (result < 0 && errno == EINTR) {
        result = call();
    }
    return result;
}

// Returns false, with errno set, if the bytes cannot all be written.
bool write_fully(int descriptor, View bytes) {
    size_t n_done = 0;
    while (n_done < bytes.size) {
        const size_t n_wanted = std::min(bytes.size - n_done, kMaxBytesPerCall);
        const ssize_t n_written =
            retry_if_interrupted([&] { return write(descriptor, bytes.data + n_done, n_wanted); });
        if (n_written < 0) {
            return false;
        }
        n_done += n_written;
    }
    return true;
}

// Returns false, with errno set, if the file cannot be synced.
bool sync_descriptor(int descriptor) {
#ifdef F_FULLFSYNC
    // On macOS, fsync() leaves the data in the drive's cache. It is the fallback for file systems that offer no more.
    if (fcntl(descriptor, F_FULLFSYNC) == 0) {
        return true;
    }
#endif
    return fsync(descriptor) == 0;
}

int open_for_locking(const Path &path) {
    const int flags = std::filesystem::is_directory(path) ? O_RDONLY : O_RDWR | O_CREAT;
    return open_or_fail(path, flags, "write");
}

} // namespace

void Files::make_folder(const Path &path) {
    // If the parents cannot be created, mkdir() fails too, and that failure is reported.
    std::error_code ignored;
    std::filesystem::create_directories(path.parent_path(), ignored);
    if (mkdir(path.c_str(), folder_mode_) != 0 && errno != EEXIST) {
        fail_on("create", path);
    }
}

void Files::write(const Path &path, const std::vector<View> &parts) {
    const int descriptor = open_or_fail(path, O_WRONLY | O_CREAT | O_TRUNC, "write", folder_mode_ & kReadWriteForAll);
    for (const View &part : parts) {
        if (!write_fully(descriptor, part)) {
            close_and_fail(descriptor, "write", path);
        }
    }
    if (close(descriptor) != 0) {
        fail_on("write", path);
    }
}

void Files::sync(const Path &path) {
    const int descriptor = open_or_fail(path, O_RDONLY, "sync");
    // EINVAL comes from file systems that cannot sync a folder, where nothing more can be done.
    if (!sync_descriptor(descriptor) && errno != EINVAL) {
        close_and_fail(descriptor, "sync", path);
    }
    close(descriptor);
}

void Files::rename(const Path &from, const Path &to) {
    if (::rename(from.c_str(), to.c_str()) != 0) {
        fail_on("write", to);
    }
}

void Files::remove(const Path &path) {
    if (unlink(path.c_str()) != 0 && errno != ENOENT) {
        fail_on("remove", path);
    }
}

void Files::replace(const Path &path, const std::vector<View> &parts, bool durable) {
    const Path temporary = temporary_name_for(path);
    try {
        write(temporary, parts);
        if (durable) {
            sync(temporary);
        }
        rename(temporary, path);
    } catch (const Error &error) {
        unlink(temporary.c_str());
        // The message should name the file that the user knows, and not the temporary one.
        std::string message = error.what();
        const size_t name_at = message.find(temporary.string());
        if (name_at != std::string::npos) {
            message.replace(name_at, temporary.string().size(), path.string());
        }
        throw Error(error.status(), message);
    }
}

Files &real_files() {
    static Files files;
    return files;
}

Path temporary_name_for(const Path &path) {
    // The counter starts at random, because machines that share a folder can have the same process ids.
    static std::atomic<unsigned> counter{std::random_device()()};
    return join(path.string(), kTemporaryMarker, getpid(), "-", counter++);
}

std::optional<std::string> final_name_of(const Path &path) {
    const std::string name = path.filename().string();
    const size_t marker_at = name.rfind(kTemporaryMarker);
    if (marker_at == std::string::npos) {
        return std::nullopt;
    }
    return name.substr(0, marker_at);
}

std::vector<Path> list_folder(const Path &folder) {
    std::vector<Path> entries;
    std::error_code error;
    std::filesystem::directory_iterator entry(folder, error);
    while (!error && entry != std::filesystem::directory_iterator()) {
        entries.push_back(entry->path());
        entry.increment(error);
    }
    if (error && !means_missing(error.value())) {
        fail_on("list", folder, error.value());
    }
    return entries;
}

uint64_t size_of(const Path &path) {
    struct stat status{};
    if (stat(path.c_str(), &status) == 0) {
        return status.st_size;
    }
    if (!means_missing(errno)) {
        fail_on("read", path);
    }
    return 0;
}

std::filesystem::file_time_type modified_at(const Path &path) {
    std::error_code ignored;
    return std::filesystem::last_write_time(path, ignored);
}

bool is_present(const Path &path) { return access(path.c_str(), F_OK) == 0; }

bool is_missing(const Path &path) { return access(path.c_str(), F_OK) != 0 && means_missing(errno); }

InputFile::InputFile(const Path &path) : path_(path), descriptor_(open_or_fail(path, O_RDONLY, "read")) {
    struct stat status{};
    if (fstat(descriptor_, &status) != 0) {
        close_and_fail(descriptor_, "read", path);
    }
    if (S_ISDIR(status.st_mode)) {
        close_and_fail(descriptor_, "read", path, EISDIR);
    }
    size_ = status.st_size;
    is_regular_ = S_ISREG(status.st_mode);
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(uint64_t offset, void *out, size_t count) const {
    size_t n_done = 0;
    while (n_done < count) {
        uint8_t *target = static_cast<uint8_t *>(out) + n_done;
        const size_t n_wanted = std::min(count - n_done, kMaxBytesPerCall);
        const auto position = static_cast<off_t>(offset + n_done);
        const ssize_t n_read = retry_if_interrupted([&] { return pread(descriptor_, target, n_wanted, position); });
        if (n_read < 0) {
            fail_on("read", path_);
        }
        if (n_read == 0) {
            throw Truncated();
        }
        n_done += n_read;
    }
}

Bytes InputFile::read(uint64_t offset, size_t count) const {
    // The count may come from a damaged file, so it is checked before anything is allocated.
    if (offset > size_ || count > size_ - offset) {
        throw Truncated();
    }
    Bytes out(count);
    read(offset, out.data(), count);
    return out;
}

Buffer<uint8_t> InputFile::read_all(size_t max_bytes) const {
    if (is_regular_) {
        Buffer<uint8_t> content(std::min<uint64_t>(size_, max_bytes));
        read(0, content.data(), content.size());
        return content;
    }
    const Bytes streamed = read_stream(max_bytes);
    Buffer<uint8_t> content(streamed.size());
    std::copy(streamed.begin(), streamed.end(), content.data());
    return content;
}

// Reads a pipe or a device, whose size is not known until it ends.
Bytes InputFile::read_stream(size_t max_bytes) const {
    Bytes content;
    Bytes block(kPipeBytes);
    while (true) {
        const size_t n_wanted = std::min(block.size(), max_bytes - content.size());
        const ssize_t n_read = retry_if_interrupted([&] { return ::read(descriptor_, block.data(), n_wanted); });
        if (n_read < 0) {
            fail_on("read", path_);
        }
        if (n_read == 0) {
            return content;
        }
        content.insert(content.end(), block.begin(), block.begin() + n_read);
    }
}

std::string InputFile::stamp() const {
    struct stat status{};
    fstat(descriptor_, &status);
#ifdef __APPLE__
    const timespec changed = status.st_ctimespec;
    const timespec modified = status.st_mtimespec;
#else
    const timespec changed = status.st_ctim;
    const timespec modified = status.st_mtim;
#endif
    if (std::abs(time(nullptr) - changed.tv_sec) <= kCoarsestTickSeconds) {
        return {};
    }
    return join(status.st_dev, ":", status.st_ino, ":", status.st_size, ":", changed.tv_sec, ".", changed.tv_nsec, ":",
                modified.tv_sec, ".", modified.tv_nsec);
}

FileLock::FileLock(const Path &path, const std::function<bool()> &keep_waiting) : descriptor_(open_for_locking(path)) {
    while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK && errno != EINTR) {
            close_and_fail(descriptor_, "lock", path);
        }
        if (!keep_waiting()) {
            close(descriptor_);
            fail(KVSEQ_ERR_BUSY, "another process holds ", path.string());
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

FileLock::~FileLock() {
    // Closing alone would leave the lock held if a forked child has a copy of the descriptor.
    flock(descriptor_, LOCK_UN);
    close(descriptor_);
}

} // namespace kvseq
