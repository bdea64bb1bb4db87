// Reads a GGUF's metadata and tensors without loading it as a model. ggml aborts on a value of the
// wrong type, so every access here checks first.
#pragma once

#include "llama/binding.h"

namespace kvseq {

class GgufFile {
  public:
    // Both throw `status` if it is no GGUF. The second borrows `bytes`.
    GgufFile(const Path &path, kvseq_status status);
    GgufFile(View bytes, const Path &path, kvseq_status status);

    bool has(const std::string &key) const;
    // Empty, or `otherwise`, unless the key holds a value of that kind. Of a number for each layer, the largest.
    std::string text(const std::string &key) const;
    double number(const std::string &key, double otherwise = 0) const;
    View array(const std::string &key, gguf_type type, size_t item_size) const;

    struct Tensor {
        ggml_type type = GGML_TYPE_F32;
        uint64_t offset = 0, bytes = 0;
        size_t columns = 0, rows = 0;
    };
    std::optional<Tensor> tensor(const std::string &name) const;
    std::vector<float> read_floats(const Tensor &tensor) const;

  private:
    Path path_;
    Owned<gguf_context, &LlamaApi::gguf_free> context_;
};

// Converts any of ggml's types.
void to_floats(ggml_type type, const void *from, float *to, size_t count);

} // namespace kvseq
