// Reads stored prompts back as text, for the reports that show them.
#pragma once

#include "base/json.h"
#include "model/detokenizer.h"
#include "model/model_files.h"
#include "store/store.h"

namespace kvseq {

// The model of each root, looked up once.
class RootModels {
  public:
    struct Model {
        std::string name;
        Json identity;
        // Null unless the model's file is at `other_file`, or where it was when the root was stored.
        std::shared_ptr<const Detokenizer> detokenizer;

        bool is_approximate() const { return identity.contains("approximate"); }
    };

    RootModels(const store::Store &store, Path other_file)
        : store_(store), other_file_(std::move(other_file)), files_(store) {}

    const Model &of(const Digest &root);

  private:
    std::shared_ptr<const Detokenizer> try_to_load(const Path &path, const std::string &weights);

    const store::Store &store_;
    const Path other_file_;
    FileDigests files_;
    std::map<std::string, std::shared_ptr<const Detokenizer>> by_weights_;
    std::map<Digest, Model> by_root_;
};

// Reads parts of paths, and each chunk's file at most once.
class StoredTokens {
  public:
    explicit StoredTokens(const store::Store &store) : store_(store) {}

    // The tokens at positions [begin, end) of a path. They stop at its end, or before a chunk that cannot be read.
    Tokens along(const std::vector<store::Link> &path, uint32_t begin, uint32_t end);

  private:
    const Tokens &of_chunk(const Digest &id);

    const store::Store &store_;
    std::map<Digest, Tokens> by_chunk_;
};

// Drops the parts of characters that text which was cut between tokens may start and end with.
std::string whole_characters(const std::string &text);

} // namespace kvseq
