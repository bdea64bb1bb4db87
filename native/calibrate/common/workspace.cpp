#include "calibrate/common/workspace.h"

#include "base/error.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

namespace kvseq::calibrate {
namespace {

constexpr const char *kWorkExtension = ".work";

// Throws KVSEQ_ERR_BUSY at once if the lock is held. The folder itself is locked, so that no lock file is left in it.
std::unique_ptr<FileLock> lock_profiles(const Path &profiles) {
    const auto never_wait = [] { return false; };
    return std::make_unique<FileLock>(profiles, never_wait);
}

// Removes only what a calibration writes, so a folder that holds anything else stays.
void remove_workspace(const Path &folder) {
    for (const Path &path : list_folder(folder)) {
        const Path final_name = final_name_of(path).value_or(path.string());
        if (final_name.extension() == kWorkExtension) {
            real_files().remove(path);
        }
    }
    rmdir(folder.c_str());
}

std::vector<Path> list_workspaces(const Path &profiles) {
    std::vector<Path> folders;
    for (const Path &path : list_folder(profiles)) {
        if (path.extension() == kWorkExtension && Digest::parse(path.stem().string())) {
            folders.push_back(path);
        }
    }
    return folders;
}

void discard_workspaces_in(const Path &profiles) {
    if (!is_present(profiles)) {
        return;
    }
    try {
        const std::unique_ptr<FileLock> lock = lock_profiles(profiles);
        for (const Path &folder : list_workspaces(profiles)) {
            remove_workspace(folder);
        }
    } catch (const Error &error) {
        if (error.status() != KVSEQ_ERR_BUSY) {
            throw;
        }
    }
}

} // namespace

MappedFile::MappedFile(const Path &path) : file_size_(size_of(path)) {
    if (file_size_ < sizeof(Digest)) {
        fail(KVSEQ_ERR_IO, "cannot read ", path.string());
    }
    // If the file cannot be opened, then mmap() fails too.
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    data_ = mmap(nullptr, file_size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
    close(descriptor);
    if (data_ == MAP_FAILED) {
        fail(KVSEQ_ERR_IO, "cannot read ", path.string());
    }
}

MappedFile::~MappedFile() { munmap(data_, file_size_); }

bool MappedFile::is_intact() const {
    const View content = view();
    return digest(content) == load<Digest>(content.data + content.size);
}

void MappedFile::release() const { madvise(data_, file_size_, MADV_DONTNEED); }

Workspace::Workspace(const Path &profiles, const Digest &job) : folder_(profiles / (job.hex() + kWorkExtension)) {
    // The parent may be the store's folder, which must be private too.
    real_files().make_folder(profiles.parent_path());
    real_files().make_folder(profiles);
    try {
        lock_ = lock_profiles(profiles);
    } catch (const Error &error) {
        if (error.status() == KVSEQ_ERR_BUSY) {
            fail(KVSEQ_ERR_BUSY, "another calibration is running: ", error.what());
        }
        throw;
    }

    for (const Path &folder : list_workspaces(profiles)) {
        if (folder != folder_) {
            remove_workspace(folder);
        }
    }
    real_files().make_folder(folder_);
}

uint64_t Workspace::bytes() const {
    uint64_t total = 0;
    for (const Path &path : list_folder(folder_)) {
        total += size_of(path);
    }
    return total;
}

bool Workspace::has(const std::string &name) const {
    return size_of(path_of(name)) > sizeof(Digest) && open(name)->is_intact();
}

void Workspace::put(const std::string &name, View content) const {
    // No sync is needed, since the digest shows what a power cut has damaged.
    const Digest checksum = digest(content);
    const View checksum_bytes{&checksum, sizeof checksum};
    real_files().replace(path_of(name), {content, checksum_bytes}, /*durable=*/false);
}

std::unique_ptr<MappedFile> Workspace::open(const std::string &name) const {
    return std::make_unique<MappedFile>(path_of(name));
}

std::optional<Bytes> Workspace::find(const std::string &name) const {
    if (size_of(path_of(name)) <= sizeof(Digest)) {
        return std::nullopt;
    }
    const InputFile file(path_of(name));
    Bytes content = file.read(0, file.size() - sizeof(Digest));
    if (digest(content) != load<Digest>(file.read(content.size(), sizeof(Digest)).data())) {
        return std::nullopt;
    }
    return content;
}

Bytes Workspace::get(const std::string &name, const std::function<Bytes()> &make) const {
    std::optional<Bytes> content = find(name);
    if (!content) {
        content = make();
        put(name, *content);
    }
    return std::move(*content);
}

void Workspace::clear() const {
    discard();
    real_files().make_folder(folder_);
}

void Workspace::discard() const { remove_workspace(folder_); }

Path Workspace::path_of(const std::string &name) const { return folder_ / (name + kWorkExtension); }

void discard_workspaces(const Path &profiles) {
    discard_workspaces_in(profiles);
    discard_workspaces_in(automatic_workspaces(profiles));
}

} // namespace kvseq::calibrate
