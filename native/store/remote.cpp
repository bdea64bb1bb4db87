#include "store/remote.h"

#include "base/background.h"
#include "base/error.h"

#include <filesystem>
#include <utility>

namespace kvseq::store {
namespace {

// Runs `work` on another thread and returns its result. After the timeout this throws and abandons the thread, so
// `work` must own all that it uses.
template <class Work> auto run_with_timeout(double timeout_seconds, Work work) {
    auto result = Background().start(std::move(work));
    if (!is_ready(result, timeout_seconds)) {
        fail(KVSEQ_ERR_IO, "it did not answer in time");
    }
    return result.get();
}

// Throws unless `folder` is a folder, or is missing from one. The first push creates the folder, so its absence is no
// error. But if its parent is missing too, it is more likely on a file system that is not mounted.
void require_usable_folder(const Path &folder) {
    const Path nearest = is_present(folder) ? folder : folder.parent_path();
    if (!std::filesystem::is_directory(nearest)) {
        fail(KVSEQ_ERR_IO, folder.string(), " is not a folder");
    }
}

std::optional<Bytes> read_object(const Path &folder, const std::string &name) {
    const Path path = folder / name;
    if (!std::filesystem::exists(path)) {
        require_usable_folder(folder);
        return std::nullopt;
    }
    const InputFile file(path);
    return file.read(0, file.size());
}

void write_object(const Path &path, const Bytes &content) {
    Files files(/*is_private=*/false);
    files.make_folder(path.parent_path());
    files.replace(path, {content}, /*durable=*/true);
}

class FolderRemote : public Remote {
  public:
    explicit FolderRemote(Path folder) : folder_(std::move(folder)) {}

    std::optional<Bytes> get(const std::string &name, double timeout_seconds) const override {
        return run_with_timeout(timeout_seconds, [folder = folder_, name] { return read_object(folder, name); });
    }

    void put(const std::string &name, Bytes content, double timeout_seconds) const override {
        run_with_timeout(timeout_seconds,
                         [path = folder_ / name, content = std::move(content)] { write_object(path, content); });
    }

  private:
    Path folder_;
};

} // namespace

std::shared_ptr<const Remote> remote_folder(const Path &folder) {
    Path absolute = std::filesystem::absolute(folder);
    if (!absolute.has_filename()) {
        absolute = absolute.parent_path(); // This drops a trailing slash.
    }
    return std::make_shared<const FolderRemote>(absolute);
}

} // namespace kvseq::store
