// Products with a model's weights, and their derivatives.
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

    const GgufFile &metadata() const { return files_.front(); }
    std::optional<GgufFile::Tensor> tensor(const std::string &name) const;
    // Returns all of a small tensor, or nothing if there is none of that name.
    std::vector<float> read(const std::string &name) const;
    Matrix read_rows(const std::string &name, const Tokens &rows) const;

    // Returns `inputs` times the transpose of `n_rows` rows of the tensor, from `first_row` on. The number of inputs
    // must be a multiple of kColumnMultiple.
    Matrix apply(const Matrix &inputs, const std::string &name, size_t first_row, size_t n_rows, Pool &pool) const;

    // Returns `gradient` times as many rows of the tensor as `gradient` has columns, from `first_row` on.
    Matrix multiply(const Matrix &gradient, const std::string &name, size_t first_row, Pool &pool) const;

  private:
    const GgufFile *file_with(const std::string &name) const;

    std::vector<GgufFile> files_;
};

} // namespace kvseq::calibrate
