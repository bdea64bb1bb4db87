#include "calibrate/gradient/weights.h"

#include "model/model_files.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

// A block of this many rows stays in the CPU's cache as floats.
constexpr size_t kRowsPerBlock = 128;

GgufFile::Tensor rows_of(GgufFile::Tensor tensor, size_t first, size_t count) {
    const size_t row_bytes = tensor.bytes / tensor.rows;
    tensor.offset += first * row_bytes;
    tensor.bytes = count * row_bytes;
    tensor.rows = count;
    return tensor;
}

} // namespace

ModelWeights::ModelWeights(const Path &model) {
    for (const Path &path : model_files(model)) {
        files_.emplace_back(path, KVSEQ_ERR_MODEL);
    }
}

const GgufFile *ModelWeights::file_with(const std::string &name) const {
    for (const GgufFile &file : files_) {
        if (file.tensor(name)) {
            return &file;
        }
    }
    return nullptr;
}

bool ModelWeights::has(const std::string &name) const {
    const GgufFile *file = file_with(name);
    return file && file->tensor(name).value().columns % kColumnMultiple == 0;
}

Matrix ModelWeights::multiply(const Matrix &gradient, const std::string &name, size_t first_row, Pool &pool) const {
    const GgufFile &file = *file_with(name);
    const GgufFile::Tensor tensor = file.tensor(name).value();

    // The blocks are dealt out to a fixed number of partial sums, so the result is the same with any number of threads.
    constexpr size_t kPartialSums = 8;
    const size_t n_blocks = ceil_div(gradient.n_columns, kRowsPerBlock);
    std::vector<Matrix> sums(std::min(kPartialSums, n_blocks));
    pool.each(sums.size(), [&](size_t sum) {
        sums[sum] = Matrix(gradient.n_rows, tensor.columns);
        for (size_t block = sum; block < n_blocks; block += sums.size()) {
            const size_t first = block * kRowsPerBlock;
            const size_t count = std::min(kRowsPerBlock, gradient.n_columns - first);
            const std::vector<float> weights = file.read_floats(rows_of(tensor, first_row + first, count));
            const Matrix factors = gradient.column_range(first, count);
            kernels::multiply_floats(factors.rows(), /*transposed=*/false, {weights.data(), tensor.columns},
                                     sums[sum].rows(), gradient.n_rows, tensor.columns, count);
        }
    });
    for (size_t sum = 1; sum < sums.size(); ++sum) {
        sums[0].add(sums[sum]);
    }
    return std::move(sums[0]);
}

} // namespace kvseq::calibrate
