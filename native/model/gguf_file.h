// Reads a GGUF's metadata and tensors without loading it as a model. The reader is ggml's own, compiled into kvseq, so
// this needs no libllama. ggml aborts on a value of the wrong type, so every access here checks the type first.
#pragma once

#include "base/files.h"

#include <ggml-cpp.h>

namespace kvseq {

class GgufFile {
  public:
    // Throws `status` if the file is no GGUF.
    GgufFile(const Path &path, kvseq_status status);
    // The same for a file in memory, which errors call `name`. read_floats() cannot be used on it.
    GgufFile(View bytes, const Path &name, kvseq_status status);

    bool has(const std::string &key) const;
    // Returns "" unless the key holds a string.
    std::string text(const std::string &key) const;
    // Returns `otherwise` unless the key holds a number. If it holds one for each layer, returns the largest.
    double number(const std::string &key, double otherwise = 0) const;
    // The bytes of an array, or none unless the key holds an array of that type.
    View array(const std::string &key, gguf_type type, size_t item_size) const;
    // The items of an array of signed or unsigned 32-bit integers, or none.
    std::vector<int32_t> integers(const std::string &key) const;
    // The items of an array of strings, or none.
    std::vector<std::string> texts(const std::string &key) const;

    struct Tensor {
        ggml_type type = GGML_TYPE_F32;
        uint64_t offset = 0; // from the start of the file
        uint64_t bytes = 0;
        size_t columns = 0;
        size_t rows = 0; // of all further dimensions together
    };
    std::optional<Tensor> tensor(const std::string &name) const;
    std::vector<float> read_floats(const Tensor &tensor) const;

  private:
    void require_parsed(kvseq_status status) const;
    // Returns GGUF_TYPE_COUNT if there is no such key.
    gguf_type type_of(const std::string &key) const;
    int64_t index_of(const std::string &key) const;

    Path path_;
    gguf_context_ptr context_;
};

} // namespace kvseq
