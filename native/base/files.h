// Reading, writing and locking files. Failures throw KVSEQ_ERR_IO, with the path and the system's reason.
#pragma once

#include "base/buffer.h"
#include "base/bytes.h"

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace kvseq {

using Path = std::filesystem::path;

// Every change to the disk goes through this class, so that tests can fake a full disk or a power cut.
class Files {
  public:
    // If `is_private`, only their owner can use the files and folders that are created. Otherwise the umask decides.
    explicit Files(bool is_private = true) noexcept : folder_mode_(is_private ? 0700 : 0777) {}
    virtual ~Files() = default;

    // Creates a folder, unless it exists. Missing parents are created too, but are never private.
    virtual void make_folder(const Path &path);

    // Creates or truncates a file, and writes `parts` to it in order.
    virtual void write(const Path &path, const std::vector<View> &parts);

    // Makes a file's content, or a folder's list of entries, survive a power cut.
    virtual void sync(const Path &path);

    // Syncs a file by calling `own_sync`. This is for a file on which SQLite holds POSIX locks: sync() would open and
    // close the file, and closing any descriptor of a file drops all of the process's locks on it.
    virtual void sync_with(const Path & /*path*/, const std::function<void()> &own_sync) { own_sync(); }

    virtual void rename(const Path &from, const Path &to);

    // Removes a file. It is no error if the file does not exist.
    virtual void remove(const Path &path);

    // Writes a temporary file and renames it to `path`. Readers see the old file or the new one, and a failure leaves
    // the old one. If `durable`, the content is synced before the rename; the caller must still sync the folder.
    void replace(const Path &path, const std::vector<View> &parts, bool durable);

  private:
    unsigned folder_mode_; // Files get the same permissions, less the right to execute.
};

// Returns the Files that everything but a test uses. What it creates is private.
Files &real_files();

// Returns a new name beside `path`, for a file that is to be renamed to it.
Path temporary_name_for(const Path &path);
// If `path` is such a file, returns the name that it was meant to get.
std::optional<std::string> final_name_of(const Path &path);

// Returns the entries of a folder, or none if the folder does not exist.
std::vector<Path> list_folder(const Path &folder);

// Returns the size of a file in bytes, or 0 if the file does not exist.
uint64_t size_of(const Path &path);

// A file that cannot be looked at counts as the oldest.
std::filesystem::file_time_type modified_at(const Path &path);

// These return whether a file is known to exist, and whether it is known not to. Both are false if the system cannot
// tell, as in a folder that may not be searched.
bool is_present(const Path &path);
bool is_missing(const Path &path);

// A file that is open for reading.
class InputFile {
  public:
    // If there is no such file, the error has Fault::missing.
    explicit InputFile(const Path &path);
    ~InputFile();
    InputFile(const InputFile &) = delete;
    InputFile &operator=(const InputFile &) = delete;

    // Returns the size that the file had when it was opened.
    uint64_t size() const { return size_; }

    // These read `count` bytes from `offset`, and throw Truncated if the file ends first.
    void read(uint64_t offset, void *out, size_t count) const;
    Bytes read(uint64_t offset, size_t count) const;

    // Reads the whole file, or its first `max_bytes` if it is longer. Unlike read(), this works on a pipe.
    Buffer<uint8_t> read_all(size_t max_bytes = SIZE_MAX) const;

    // Returns a summary of the file's metadata that changes whenever its content may have. It is empty if the file
    // changed so recently that another change could fall within the same tick of the file system's clock.
    std::string stamp() const;

  private:
    Bytes read_stream(size_t max_bytes) const;

    Path path_;
    int descriptor_;
    uint64_t size_ = 0;
    bool is_regular_ = false;
};

// A lock that excludes other threads and other processes. The kernel releases it if its holder dies.
class FileLock {
  public:
    // Locks a folder, or a file that it creates if need be. While someone else holds the lock, this calls
    // `keep_waiting` every millisecond, and throws KVSEQ_ERR_BUSY once that returns false.
    FileLock(const Path &path, const std::function<bool()> &keep_waiting);
    ~FileLock();
    FileLock(const FileLock &) = delete;
    FileLock &operator=(const FileLock &) = delete;

  private:
    int descriptor_;
};

} // namespace kvseq
