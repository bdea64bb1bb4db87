#include "calibrate/gradient/tensors.h"

#include "base/error.h"
#include "kernels/gemm.h"

#include <algorithm>

namespace kvseq::calibrate {
namespace {

size_t count_rows(const ggml_tensor *tensor) { return tensor->ne[1] * tensor->ne[2] * tensor->ne[3]; }

// Calls visit(row, offset) for each row, where `offset` counts the elements between the tensor's start and the row's.
template <class Visit> void for_each_row(const ggml_tensor *tensor, const Visit &visit) {
    size_t row = 0;
    for (int64_t i3 = 0; i3 < tensor->ne[3]; ++i3) {
        for (int64_t i2 = 0; i2 < tensor->ne[2]; ++i2) {
            for (int64_t i1 = 0; i1 < tensor->ne[1]; ++i1) {
                const size_t bytes = i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3];
                visit(row++, bytes / ggml_type_size(tensor->type));
            }
        }
    }
}

// These two count elements too.
size_t column_stride(const ggml_tensor *tensor) { return tensor->nb[0] / ggml_type_size(tensor->type); }
size_t offset_in_owner(const ggml_tensor *tensor) { return tensor->view_offs / ggml_type_size(tensor->type); }

// `memory` has a float for each element from the tensor's start on.
Matrix gather(const ggml_tensor *tensor, const float *memory) {
    Matrix matrix = zeros_like(tensor);
    const size_t stride = column_stride(tensor);
    for_each_row(tensor, [&](size_t row, size_t offset) {
        for (size_t c = 0; c < matrix.n_columns; ++c) {
            matrix[row][c] = memory[offset + c * stride];
        }
    });
    return matrix;
}

template <class T> std::vector<T> read_memory(const ggml_tensor *tensor) {
    std::vector<T> memory(libllama().ggml_nbytes(tensor) / sizeof(T));
    libllama().ggml_backend_tensor_get(tensor, memory.data(), 0, memory.size() * sizeof(T));
    return memory;
}

template <class Integer> std::vector<float> read_integers(const ggml_tensor *tensor) {
    const std::vector<Integer> integers = read_memory<Integer>(tensor);
    return {integers.begin(), integers.end()};
}

std::vector<float> read_as_floats(const ggml_tensor *tensor) {
    switch (tensor->type) {
    case GGML_TYPE_F32:
        return read_memory<float>(tensor);
    case GGML_TYPE_F16: {
        const std::vector<uint16_t> halves = read_memory<uint16_t>(tensor);
        std::vector<float> floats(halves.size());
        kernels::f16_to_f32(halves.data(), floats.data(), floats.size());
        return floats;
    }
    case GGML_TYPE_I32:
        return read_integers<int32_t>(tensor);
    case GGML_TYPE_I64:
        return read_integers<int64_t>(tensor);
    default:
        fail(KVSEQ_ERR_MODEL, "cannot calibrate this model: its tensor ", tensor->name, " is of type ",
             ggml_type_name(tensor->type));
    }
}

} // namespace

std::string original_name(const ggml_tensor *tensor) {
    std::string name = tensor->name;
    const size_t first_mark = name.find('#');
    if (first_mark == std::string::npos) {
        return name;
    }
    return name.substr(first_mark + 1, name.find('#', first_mark + 1) - first_mark - 1);
}

Matrix zeros_like(const ggml_tensor *tensor) { return {count_rows(tensor), static_cast<size_t>(tensor->ne[0])}; }

Matrix read_tensor(const ggml_tensor *tensor) { return gather(tensor, read_as_floats(tensor).data()); }

void Gradients::add(const ggml_tensor *tensor, const Matrix &gradient) {
    std::vector<float> &memory = by_owner_[owner_of(tensor)];
    memory.resize(ggml_nelements(owner_of(tensor)));
    const size_t n_columns = tensor->ne[0];
    const size_t stride = column_stride(tensor);
    for_each_row(tensor, [&](size_t row, size_t offset) {
        const float *from = &gradient.values[row * n_columns];
        float *to = &memory[offset_in_owner(tensor) + offset];
        for (size_t c = 0; c < n_columns; ++c) {
            to[c * stride] += from[c];
        }
    });
}

Matrix Gradients::get(const ggml_tensor *tensor) const {
    return gather(tensor, &by_owner_.at(owner_of(tensor))[offset_in_owner(tensor)]);
}

} // namespace kvseq::calibrate
