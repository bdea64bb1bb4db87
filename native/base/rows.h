// A view of a row-major matrix.
#pragma once

#include <cstddef>

namespace kvseq {

// Borrowed rows that lie `stride` elements apart.
template <class T> struct Rows {
    T *data = nullptr;
    size_t stride = 0;

    T *operator[](size_t row) const { return data + row * stride; }
    Rows at(size_t row, size_t column = 0) const { return {data + row * stride + column, stride}; }
    operator Rows<const T>() const { return {data, stride}; }
};

} // namespace kvseq
