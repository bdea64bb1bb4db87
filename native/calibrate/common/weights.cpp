#include "calibrate/common/weights.h"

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

std::optional<GgufFile::Tensor> ModelWeights::tensor(const std::string &name) const {
    const GgufFile *file = file_with(name);
    return file ? file->tensor(name) : std::nullopt;
}

std::vector<float> ModelWeights::read(const std::string &name) const {
    const GgufFile *file = file_with(name);
    return file ? file->read_floats(file->tensor(name).value()) : std::vector<float>();
}

Matrix ModelWeights::read_rows(const std::string &name, const Tokens &rows) const {
    const GgufFile &file = *file_with(name);
    const GgufFile::Tensor whole = file.tensor(name).value();
    Matrix chosen(rows.size(), whole.columns);
    for (size_t i = 0; i < rows.size(); ++i) {
        if (static_cast<size_t>(rows[i]) >= whole.rows) {
            fail(KVSEQ_ERR_MODEL, name, " has no row ", rows[i]);
        }
        const std::vector<float> row = file.read_floats(rows_of(whole, rows[i], 1));
        std::copy(row.begin(), row.end(), chosen[i]);
    }
    return chosen;
}

// The kernel wants the rows of its second matrix to be outputs, so this computes the result's transpose.
Matrix ModelWeights::apply(const Matrix &inputs, const std::string &name, size_t first_row, size_t n_rows,
                           Pool &pool) const {
    const GgufFile &file = *file_with(name);
    const GgufFile::Tensor whole = file.tensor(name).value();
    const Matrix columns = inputs.transposed();
    Matrix outputs(inputs.n_rows, n_rows);
    pool.each(ceil_div(n_rows, kRowsPerBlock), [&](size_t block) {
        const size_t first = block * kRowsPerBlock;
        const size_t count = std::min(kRowsPerBlock, n_rows - first);
        const std::vector<float> weights = file.read_floats(rows_of(whole, first_row + first, count));
        Matrix part(count, inputs.n_rows);
        kernels::multiply_floats({weights.data(), whole.columns}, /*transposed=*/false, columns.rows(), part.rows(),
                                 count, inputs.n_rows, whole.columns);
        outputs.set_columns(first, part.transposed());
    });
    return outputs;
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
