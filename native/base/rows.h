// A view of a row-major matrix.
#pragma once

#include <cstddef>

namespace kvseq {

// The rows lie `stride` elements apart, in memory that something else owns. The view does not know their number or
// their length.
template <class T> struct Rows {
    T *data = nullptr;
    size_t stride = 0;

    T *operator[](size_t row) const { return data + row * stride; }

    // Returns the submatrix whose first element is at `row` and `column`.
    Rows at(size_t row, size_t column = 0) const { return {data + row * stride + column, stride}; }

    operator Rows<const T>() const { return {data, stride}; }
};

} // namespace kvseq
