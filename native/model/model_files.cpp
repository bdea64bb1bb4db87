#include "model/model_files.h"

#include "store/admission.h"

#include <iomanip>

namespace kvseq {
namespace {

// The digest of the digests of each 1 MiB block. The result is stored, so the block size cannot change.
Digest hash_files(const std::vector<Path> &paths) {
    constexpr size_t kBlockBytes = size_t{1} << 20;
    Writer block_digests;
    Bytes block(kBlockBytes);
    for (const Path &path : paths) {
        const InputFile file(path);
        for (uint64_t offset = 0; offset < file.size(); offset += kBlockBytes) {
            const size_t count = std::min<uint64_t>(kBlockBytes, file.size() - offset);
            file.read(offset, block.data(), count);
            block_digests.put(digest({block.data(), count}));
        }
    }
    return digest(block_digests.bytes);
}

// Text that changes whenever one of the files may have. Nothing if one changed too recently to tell.
std::optional<std::string> stamp_files(const std::vector<Path> &paths) {
    std::string stamps = "model";
    for (const Path &path : paths) {
        const std::string stamp = InputFile(path).stamp();
        if (stamp.empty()) {
            return std::nullopt;
        }
        stamps += " " + stamp;
    }
    return stamps;
}

std::optional<Digest> read_digest_record(const store::Store &store, const Digest &id) {
    try {
        const store::Record record = store::read_record(store.config().record(id));
        return Reader(record.payload).get<Digest>();
    } catch (const Error &) {
        return std::nullopt;
    }
}

void require_gguf_magic(const Path &path) {
    const std::string magic = "GGUF";
    const InputFile file(path);
    if (file.size() == 0) {
        fail(KVSEQ_ERR_MODEL, path.string(), " is empty");
    }
    if (file.size() < magic.size() || View(file.read(0, magic.size())).text() != magic) {
        fail(KVSEQ_ERR_MODEL, path.string(), " is not a GGUF file");
    }
}

} // namespace

std::vector<Path> model_files(const Path &first) {
    constexpr int kDigits = 5;
    const std::string marker = "-00001-of-";
    const std::string extension = ".gguf";
    const std::string name = first.string();
    const size_t marker_at = name.rfind(marker);
    if (marker_at == std::string::npos || name.size() != marker_at + marker.size() + kDigits + extension.size()) {
        return {first};
    }
    const std::string stem = name.substr(0, marker_at);
    const std::string total = name.substr(marker_at + marker.size(), kDigits);
    const long n_files = std::strtol(total.c_str(), nullptr, 10);
    std::vector<Path> files{first};
    for (long number = 2; number <= n_files; ++number) {
        files.emplace_back(join(stem, "-", std::setfill('0'), std::setw(kDigits), number, "-of-", total, extension));
    }
    return files;
}

void require_gguf(const Path &first, const char *what) {
    if (first.empty()) {
        fail(KVSEQ_ERR_ARGUMENT, "no ", what, " was given");
    }
    try {
        for (const Path &path : model_files(first)) {
            require_gguf_magic(path);
        }
    } catch (const Error &error) {
        fail(KVSEQ_ERR_MODEL, what, ": ", error.what());
    }
}

Digest FileDigests::of(const Path &first, const char *what) {
    if (const auto known = known_.find(first); known != known_.end()) {
        return known->second;
    }
    require_gguf(first, what);
    const Digest content = recall_or_hash(model_files(first));
    known_.emplace(first, content);
    return content;
}

Digest FileDigests::recall_or_hash(const std::vector<Path> &paths) const {
    const std::optional<std::string> stamps = stamp_files(paths);
    if (!stamps) {
        return hash_files(paths);
    }
    const Digest record_id = secure_digest(*stamps);
    if (const std::optional<Digest> recalled = read_digest_record(store_, record_id)) {
        return *recalled;
    }

    const Digest content = hash_files(paths);
    const bool changed_while_hashing = stamp_files(paths) != stamps;
    if (changed_while_hashing) {
        return content;
    }
    store::Record record;
    record.header.kind = store::Kind::model;
    record.header.id = record_id;
    record.payload.assign(content.bytes.begin(), content.bytes.end());
    if (writer_) {
        writer_(record);
    } else {
        write_record(store_.without_waiting(), record);
    }
    return content;
}

void FileDigests::write_record(const store::Store &store, const store::Record &record) {
    try {
        store.change([&](store::Transaction &change) {
            store::admit(change, record, /*key=*/record.header.id, {}, /*earlier_bytes=*/0);
        });
    } catch (const Error &) { // NOLINT(bugprone-empty-catch)
    }
}

} // namespace kvseq
