// A calibration's intermediate results. They are kept on disk because they are too large for memory, and so that an
// interrupted calibration can resume.
//
// A workspace is a folder JOB.work among the profiles. Each result is a file NAME.work in it, which holds the content
// and then the content's digest.
#pragma once

#include "base/digest.h"
#include "base/files.h"
#include "calibrate/common/document.h"

#include <functional>
#include <memory>
#include <string>

namespace kvseq::calibrate {

// A workspace's file, mapped into memory and paged in as it is read.
class MappedFile final : public StateBytes {
  public:
    // Throws KVSEQ_ERR_IO.
    explicit MappedFile(const Path &path);
    ~MappedFile() override;
    MappedFile(const MappedFile &) = delete;
    MappedFile &operator=(const MappedFile &) = delete;

    // Returns the content, without the digest.
    View view() const override { return {data_, file_size_ - sizeof(Digest)}; }
    // Returns whether the content matches the digest.
    bool is_intact() const;
    void release() const override;

  private:
    void *data_ = nullptr;
    size_t file_size_;
};

class Workspace {
  public:
    // Opens or creates the workspace of `job`, a digest of all that the results depend on, and removes those of other
    // jobs. Throws KVSEQ_ERR_BUSY while another calibration uses this folder of profiles.
    Workspace(const Path &profiles, const Digest &job);

    const Path &folder() const { return folder_; }
    // Returns the size of all its files.
    uint64_t bytes() const;

    // Returns whether a result of that name is kept, and is intact.
    bool has(const std::string &name) const;
    void put(const std::string &name, View content) const;
    std::unique_ptr<MappedFile> open(const std::string &name) const;
    // Returns a small result, if it is kept and is intact. Unlike open(), this cannot raise SIGBUS if the disk fails.
    std::optional<Bytes> find(const std::string &name) const;
    // Returns the result of that name. If there is none, this first keeps what `make` returns.
    Bytes get(const std::string &name, const std::function<Bytes()> &make) const;

    // Removes all the results.
    void clear() const;
    // Removes the workspace from the disk.
    void discard() const;

  private:
    Path path_of(const std::string &name) const;

    Path folder_;
    std::unique_ptr<FileLock> lock_;
};

// Automatic calibration has its own folder among the profiles, so that it never stands in the way of the command.
inline Path automatic_workspaces(const Path &profiles) { return profiles / "automatic"; }

// Removes all workspaces, unless a calibration is running. A purge calls this, since they may hold the user's text.
void discard_workspaces(const Path &profiles);

} // namespace kvseq::calibrate
