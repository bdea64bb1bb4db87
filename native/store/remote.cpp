#include "store/remote.h"

#include "base/background.h"

namespace kvseq::store {
namespace {

template <class Work> auto within(double seconds, Work work) {
    auto result = Background().start(std::move(work));
    if (!is_ready(result, seconds)) {
        fail(KVSEQ_ERR_IO, "it did not answer in time");
    }
    return result.get();
}

// The first push makes the folder. If its parent is missing too, it is more likely an absent mount.
void require_folder(const Path &folder) {
    if (!std::filesystem::is_directory(is_present(folder) ? folder : folder.parent_path())) {
        fail(KVSEQ_ERR_IO, folder.string(), " is not a folder");
    }
}

class Folder : public Remote {
  public:
    explicit Folder(Path folder) : folder_(std::move(folder)) {}

    std::optional<Bytes> get(const std::string &name, double seconds) const override {
        return within(seconds, [folder = folder_, name]() -> std::optional<Bytes> {
            if (!std::filesystem::exists(folder / name)) {
                require_folder(folder);
                return std::nullopt;
            }
            const InputFile file(folder / name);
            return file.read(0, file.size());
        });
    }

    void put(const std::string &name, Bytes content, double seconds) const override {
        within(seconds, [path = folder_ / name, content = std::move(content)] {
            Files files(false);
            files.make_folder(path.parent_path());
            files.replace(path, {content}, true);
        });
    }

  private:
    Path folder_;
};

} // namespace

std::shared_ptr<const Remote> remote_folder(const Path &folder) {
    const Path whole = std::filesystem::absolute(folder);
    return std::make_shared<const Folder>(whole.has_filename() ? whole : whole.parent_path());
}

} // namespace kvseq::store
