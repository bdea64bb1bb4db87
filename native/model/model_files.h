// A model's files on disk, and the digest of their content, by which entries name the model.
#pragma once

#include "store/store.h"

#include <map>

namespace kvseq {

// The files of a model: several if `first` is named as the first of a split model, "NAME-00001-of-00003.gguf".
std::vector<Path> model_files(const Path &first);

// Throws KVSEQ_ERR_MODEL unless all of the files can be read and begin as a GGUF does. `what` names them in the error.
void require_gguf(const Path &first, const char *what = "model");

// Hashes GGUF files. That takes seconds, so the store remembers each digest by the files' inodes, sizes and change
// times. This object then keeps each digest as it first was: a host goes on using the weights that it loaded then.
class FileDigests {
  public:
    // Takes over the writing of a record for the store, so that the caller need not wait for the disk.
    using RecordWriter = std::function<void(const store::Record &)>;

    explicit FileDigests(store::Store store, RecordWriter writer = {})
        : store_(std::move(store)), writer_(std::move(writer)) {}

    // Throws as require_gguf() does.
    Digest of(const Path &first, const char *what = "model");

    // Writes such a record. A failure is ignored: it only means that the file is hashed again.
    static void write_record(const store::Store &store, const store::Record &record);

  private:
    Digest recall_or_hash(const std::vector<Path> &paths) const;

    store::Store store_;
    RecordWriter writer_;
    std::map<Path, Digest> known_;
};

} // namespace kvseq
