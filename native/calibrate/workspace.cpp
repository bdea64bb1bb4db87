#include "calibrate/workspace.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace kvseq::calibrate {
namespace {

constexpr const char *kSuffix = ".work";

// Locks the folder itself, so that it holds nothing but profiles when no calibration is under way.
std::unique_ptr<FileLock> lock_folder(const Path &profiles) {
    return std::make_unique<FileLock>(profiles, [] { return false; });
}

void remove_workspace(const Path &folder) {
    for (const Path &path : list_folder(folder)) {
        if (Path(unfinished_name(path).value_or(path.string())).extension() == kSuffix) {
            real_files().remove(path);
        }
    }
    rmdir(folder.c_str());
}

void remove_all_but(const Path &profiles, const Path &spared) {
    for (const Path &path : list_folder(profiles)) {
        if (path != spared && path.extension() == kSuffix && Digest::parse(path.stem().string())) {
            remove_workspace(path);
        }
    }
}

} // namespace

Mapping::Mapping(const Path &path) : size_(size_of(path)) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    if (data_ == MAP_FAILED || size_ < sizeof(Digest)) {
        fail(KVSEQ_ERR_IO, "cannot read ", path.string());
    }
    size_ -= sizeof(Digest);
}

Mapping::~Mapping() { munmap(data_, size_ + sizeof(Digest)); }

void Mapping::release() const { madvise(data_, size_, MADV_DONTNEED); }

Workspace::Workspace(const Path &profiles, const Digest &job) : folder_(profiles / (job.hex() + kSuffix)) {
    real_files().make_folder(profiles.parent_path());
    real_files().make_folder(profiles);
    try {
        lock_ = lock_folder(profiles);
    } catch (const Error &error) {
        fail(error.status(), error.status() == KVSEQ_ERR_BUSY ? "another calibration is running: " : "", error.what());
    }
    remove_all_but(profiles, folder_);
    real_files().make_folder(folder_);
}

uint64_t Workspace::bytes() const {
    uint64_t sum = 0;
    for (const Path &path : list_folder(folder_)) {
        sum += size_of(path);
    }
    return sum;
}

bool Workspace::has(const std::string &name) const {
    if (size_of(folder_ / (name + kSuffix)) <= sizeof(Digest)) {
        return false;
    }
    const auto mapping = open(name);
    const View content = mapping->view();
    return digest(content) == load<Digest>(content.data + content.size);
}

void Workspace::put(const std::string &name, View content) const {
    const Digest sum = digest(content);
    real_files().replace(folder_ / (name + kSuffix), {content, {&sum, sizeof sum}}, false);
}

std::unique_ptr<Mapping> Workspace::open(const std::string &name) const {
    return std::make_unique<Mapping>(folder_ / (name + kSuffix));
}

Bytes Workspace::get(const std::string &name, const std::function<Bytes()> &make) const {
    if (!has(name)) {
        put(name, make());
    }
    return open(name)->view().copy();
}

void Workspace::discard() const { remove_workspace(folder_); }

void discard_workspaces(const Path &profiles) {
    try {
        if (is_present(profiles)) {
            const auto lock = lock_folder(profiles);
            remove_all_but(profiles, {});
        }
    } catch (const Error &error) {
        if (error.status() != KVSEQ_ERR_BUSY) {
            throw;
        }
    }
}

} // namespace kvseq::calibrate
