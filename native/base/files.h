// Every change to the disk goes through Files, so that tests can fake a full disk or a power cut.
#pragma once

#include "base/buffer.h"

#include <filesystem>
#include <functional>
#include <optional>

namespace kvseq {

using Path = std::filesystem::path;

// All methods throw KVSEQ_ERR_IO, with the path and the system's reason.
class Files {
  public:
    // What it makes is private to its owner, or else as open as the umask allows.
    explicit Files(bool is_private = true) noexcept : mode_(is_private ? 0700 : 0777) {}
    virtual ~Files() = default;

    // Makes the folder and its parents; only the last one is private.
    virtual void make_folder(const Path &path);
    // Creates or empties a file, and writes `parts` to it.
    virtual void write(const Path &path, const std::vector<View> &parts);
    // Makes a file's content, or a folder's entries, survive a power cut.
    virtual void sync(const Path &path);
    // The same through `own_sync`, for a file that this process must not open: closing any descriptor of a file
    // drops all of the process's POSIX locks on it.
    virtual void sync_with(const Path &, const std::function<void()> &own_sync) { own_sync(); }
    virtual void rename(const Path &from, const Path &to);
    // A file that is already gone is no error.
    virtual void remove(const Path &path);

    // Readers see the old file or the new one, and a failure leaves the old. With `durable` the
    // content is synced first; the caller syncs the folder.
    void replace(const Path &path, const std::vector<View> &parts, bool durable);

  private:
    unsigned mode_;
};

Files &real_files();

// The name that `path` was to be given, if it is a leftover of Files::replace().
std::optional<std::string> unfinished_name(const Path &path);

// The entries of a folder; none if it does not exist.
std::vector<Path> list_folder(const Path &folder);
// 0 if the file does not exist.
uint64_t size_of(const Path &path);
bool is_present(const Path &path);
// Not the opposite of that: a file that cannot be looked at is neither.
bool is_missing(const Path &path);

class InputFile {
  public:
    explicit InputFile(const Path &path);
    ~InputFile();
    InputFile(const InputFile &) = delete;
    InputFile &operator=(const InputFile &) = delete;

    uint64_t size() const { return size_; }
    // Throws Truncated if the file ends first.
    void read(uint64_t offset, void *out, size_t count) const;
    Bytes read(uint64_t offset, size_t count) const;
    // All of it, from a pipe too; or its first `most` bytes.
    Buffer<uint8_t> read_all(size_t most = SIZE_MAX) const;

    // Changes whenever the content may have. Empty if the file changed so recently that a further
    // change could fall within the same tick of the file system's clock.
    std::string stamp() const;

  private:
    Path path_;
    int descriptor_;
    uint64_t size_ = 0;
    bool regular_ = false;
};

// Excludes other threads and processes. The kernel releases it when its holder dies.
class FileLock {
  public:
    // Takes a folder, or a file that it creates if need be. While another holds it, this calls `keep_waiting`
    // every millisecond, and throws KVSEQ_ERR_BUSY once that returns false.
    FileLock(const Path &path, const std::function<bool()> &keep_waiting);
    ~FileLock();
    FileLock(const FileLock &) = delete;
    FileLock &operator=(const FileLock &) = delete;

  private:
    int descriptor_;
};

} // namespace kvseq
