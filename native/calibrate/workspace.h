// A calibration's intermediate results, on disk: they are too large for memory, and let it resume.
#pragma once

#include "base/digest.h"
#include "base/files.h"

#include <functional>

namespace kvseq::calibrate {

// A file's bytes, paged in as they are read.
class Mapping {
  public:
    explicit Mapping(const Path &path);
    ~Mapping();
    Mapping(const Mapping &) = delete;
    Mapping &operator=(const Mapping &) = delete;

    View view() const { return {data_, size_}; }
    // Gives back the pages read so far.
    void release() const;

  private:
    void *data_;
    size_t size_;
};

class Workspace {
  public:
    // `job` stands for all that the results depend on. Other jobs' leftovers are removed.
    // Throws KVSEQ_ERR_BUSY while another calibration uses this folder.
    Workspace(const Path &profiles, const Digest &job);

    const Path &folder() const { return folder_; }
    uint64_t bytes() const;

    // False too if what is kept under that name is damaged.
    bool has(const std::string &name) const;
    void put(const std::string &name, View content) const;
    std::unique_ptr<Mapping> open(const std::string &name) const;
    // What is kept under that name, made first if there is nothing.
    Bytes get(const std::string &name, const std::function<Bytes()> &make) const;

    void discard() const;

  private:
    Path folder_;
    std::unique_ptr<FileLock> lock_;
};

// Workspaces may hold the user's text, so a purge removes them too. Leaves a running calibration's.
void discard_workspaces(const Path &profiles);

} // namespace kvseq::calibrate
