#include "base/files.h"

#include <atomic>
#include <cerrno>
#include <fcntl.h>
#include <random>
#include <sys/file.h>
#include <sys/stat.h>
#include <thread>
#include <unistd.h>

namespace kvseq {
namespace {

constexpr std::string_view kUnfinished = ".kvseq-tmp-";
constexpr size_t kMostPerCall = size_t{1} << 30; // macOS refuses transfers of 2 GiB

bool means_missing(int error) { return error == ENOENT || error == ENOTDIR; }

[[noreturn]] void fail_on(const char *action, const Path &path, int error = errno) {
    throw Error(KVSEQ_ERR_IO, join("cannot ", action, " ", path.string(), ": ", std::generic_category().message(error)),
                means_missing(error) ? Fault::missing : Fault::unreadable);
}

int open_or_fail(const Path &path, int flags, const char *action, unsigned mode = 0600) {
    const int descriptor = open(path.c_str(), flags | O_CLOEXEC, mode);
    if (descriptor < 0) {
        fail_on(action, path);
    }
    return descriptor;
}

// Repeats a transfer that a signal interrupted.
template <class Call> ssize_t uninterrupted(const Call &call) {
    ssize_t done = call();
    while (done < 0 && errno == EINTR) {
        done = call();
    }
    return done;
}

} // namespace

void Files::make_folder(const Path &path) {
    std::error_code ignored; // mkdir reports what matters
    std::filesystem::create_directories(path.parent_path(), ignored);
    if (mkdir(path.c_str(), mode_) != 0 && errno != EEXIST) {
        fail_on("create", path);
    }
}

void Files::write(const Path &path, const std::vector<View> &parts) {
    const int descriptor = open_or_fail(path, O_WRONLY | O_CREAT | O_TRUNC, "write", mode_ & 0666);
    for (const View &part : parts) {
        for (size_t at = 0; at < part.size;) {
            const ssize_t done = uninterrupted(
                [&] { return ::write(descriptor, part.data + at, std::min(part.size - at, kMostPerCall)); });
            if (done < 0) {
                const int error = errno;
                close(descriptor);
                fail_on("write", path, error);
            }
            at += done;
        }
    }
    if (close(descriptor) != 0) {
        fail_on("write", path);
    }
}

void Files::sync(const Path &path) {
    const int descriptor = open_or_fail(path, O_RDONLY, "sync");
#ifdef F_FULLFSYNC // macOS's fsync stops at the drive's cache
    const bool synced = fcntl(descriptor, F_FULLFSYNC) == 0 || fsync(descriptor) == 0;
#else
    const bool synced = fsync(descriptor) == 0;
#endif
    const int error = errno;
    close(descriptor);
    if (!synced && error != EINVAL) { // EINVAL: this file system cannot sync folders
        fail_on("sync", path, error);
    }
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
    static std::atomic<unsigned> counter{std::random_device()()}; // machines that share a folder share pids too
    const std::string suffix = join(kUnfinished, getpid(), "-", counter++);
    const Path unfinished = path.string() + suffix;
    try {
        write(unfinished, parts);
        if (durable) {
            sync(unfinished);
        }
        rename(unfinished, path);
    } catch (const Error &error) {
        unlink(unfinished.c_str());
        std::string message = error.what();
        if (const size_t at = message.find(suffix); at != std::string::npos) {
            message.erase(at, suffix.size()); // name the file that the user knows
        }
        throw Error(error.status(), message);
    }
}

Files &real_files() {
    static Files files;
    return files;
}

std::optional<std::string> unfinished_name(const Path &path) {
    const std::string name = path.filename().string();
    const size_t at = name.rfind(kUnfinished);
    return at == std::string::npos ? std::nullopt : std::optional(name.substr(0, at));
}

std::vector<Path> list_folder(const Path &folder) {
    std::vector<Path> entries;
    std::error_code error;
    for (std::filesystem::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
        entries.push_back(it->path());
    }
    if (error && !means_missing(error.value())) {
        fail_on("list", folder, error.value());
    }
    return entries;
}

uint64_t size_of(const Path &path) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0 && !means_missing(errno)) {
        fail_on("read", path);
    }
    return status.st_size;
}

bool is_present(const Path &path) { return access(path.c_str(), F_OK) == 0; }
bool is_missing(const Path &path) { return !is_present(path) && means_missing(errno); }

InputFile::InputFile(const Path &path) : path_(path), descriptor_(open_or_fail(path, O_RDONLY, "read")) {
    struct stat status{};
    const int error = fstat(descriptor_, &status) == 0 ? 0 : errno;
    if (error || S_ISDIR(status.st_mode)) {
        close(descriptor_);
        fail_on("read", path, error ? error : EISDIR);
    }
    size_ = status.st_size;
    regular_ = S_ISREG(status.st_mode);
}

InputFile::~InputFile() { close(descriptor_); }

void InputFile::read(uint64_t offset, void *out, size_t count) const {
    for (size_t at = 0; at < count;) {
        const ssize_t done = uninterrupted([&] {
            return pread(descriptor_, static_cast<uint8_t *>(out) + at, std::min(count - at, kMostPerCall),
                         static_cast<off_t>(offset + at));
        });
        if (done < 0) {
            fail_on("read", path_);
        }
        if (done == 0) {
            throw Truncated();
        }
        at += done;
    }
}

Bytes InputFile::read(uint64_t offset, size_t count) const {
    if (offset > size_ || count > size_ - offset) {
        throw Truncated();
    }
    Bytes out(count);
    read(offset, out.data(), count);
    return out;
}

Buffer<uint8_t> InputFile::read_all(size_t most) const {
    if (regular_) {
        Buffer<uint8_t> all(std::min<uint64_t>(size_, most));
        read(0, all.data(), all.size());
        return all;
    }
    Writer piped;
    Bytes part(1 << 16);
    const auto next = [&] {
        return ::read(descriptor_, part.data(), std::min(part.size(), most - piped.bytes.size()));
    };
    while (const ssize_t done = uninterrupted(next)) {
        if (done < 0) {
            fail_on("read", path_);
        }
        piped.raw({part.data(), static_cast<size_t>(done)});
    }
    Buffer<uint8_t> all(piped.bytes.size());
    std::copy(piped.bytes.begin(), piped.bytes.end(), all.data());
    return all;
}

std::string InputFile::stamp() const {
    struct stat status{};
    fstat(descriptor_, &status);
#ifdef __APPLE__
    const timespec changed = status.st_ctimespec, modified = status.st_mtimespec;
#else
    const timespec changed = status.st_ctim, modified = status.st_mtim;
#endif
    if (std::abs(time(nullptr) - changed.tv_sec) <= 2) { // FAT counts in steps of two seconds
        return {};
    }
    return join(status.st_dev, ":", status.st_ino, ":", status.st_size, ":", changed.tv_sec, ".", changed.tv_nsec, ":",
                modified.tv_sec, ".", modified.tv_nsec);
}

FileLock::FileLock(const Path &path, const std::function<bool()> &keep_waiting)
    : descriptor_(open_or_fail(path, std::filesystem::is_directory(path) ? O_RDONLY : O_RDWR | O_CREAT, "write")) {
    while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
        const int error = errno;
        const bool held = error == EWOULDBLOCK || error == EINTR;
        if (!held || !keep_waiting()) {
            close(descriptor_);
            if (!held) {
                fail_on("lock", path, error);
            }
            fail(KVSEQ_ERR_BUSY, "another process holds ", path.string());
        }
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
}

FileLock::~FileLock() {
    flock(descriptor_, LOCK_UN); // closing alone would leave it held by a forked child
    close(descriptor_);
}

} // namespace kvseq
