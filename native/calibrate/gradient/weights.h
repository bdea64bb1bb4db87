// The derivative of a product with a model's weights.
//
// The weights are read from the model's files, a block at a time. llama.cpp's own copy may be on a GPU, or repacked.
#pragma once

#include "calibrate/algebra/matrix.h"
#include "model/gguf_file.h"

namespace kvseq::calibrate {

class ModelWeights {
  public:
    // Opens all the files of a model, which may be split. Throws KVSEQ_ERR_MODEL.
    explicit ModelWeights(const Path &model);

    // Whether multiply() can read that tensor. An adapter's weights, for one, are not in the model's files.
    bool has(const std::string &name) const;

    // Returns `gradient` times as many rows of the tensor as `gradient` has columns, from `first_row` on.
    Matrix multiply(const Matrix &gradient, const std::string &name, size_t first_row, Pool &pool) const;

  private:
    const GgufFile *file_with(const std::string &name) const;

    std::vector<GgufFile> files_;
};

} // namespace kvseq::calibrate
