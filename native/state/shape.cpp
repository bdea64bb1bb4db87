// The shape of an attention cache, and its stored form.
#include "state/kv.h"

#include <algorithm>

namespace kvseq::state {

uint64_t Shape::token_bytes() const {
    uint64_t sum = 0;
    for (const TensorShape &tensor : tensors) {
        sum += tensor.row_bytes;
    }
    return sum;
}

bool Shape::is_unquantized() const {
    const auto is_float = [](const TensorShape &tensor) {
        return tensor.type == kTypeF16 || tensor.type == kTypeF32 || tensor.type == kTypeBf16;
    };
    return hadamard_k == 0 && hadamard_v == 0 && std::all_of(tensors.begin(), tensors.end(), is_float);
}

bool Shape::operator==(const Shape &other) const {
    return tensors == other.tensors && hadamard_k == other.hadamard_k && hadamard_v == other.hadamard_v;
}

void Shape::write(Writer &out) const {
    out.varint(hadamard_k);
    out.varint(hadamard_v);
    out.varint(n_layers());
    // Most tensors are like the one before, so they are run-length coded.
    size_t first = 0;
    while (first < tensors.size()) {
        size_t end = first + 1;
        while (end < tensors.size() && tensors[end] == tensors[first]) {
            ++end;
        }
        out.varint(end - first);
        out.varint(tensors[first].type);
        out.varint(tensors[first].row_bytes);
        first = end;
    }
}

Shape Shape::read(Reader &in) {
    Shape shape;
    shape.hadamard_k = in.varint(UINT32_MAX);
    shape.hadamard_v = in.varint(UINT32_MAX);
    const size_t layer_count = in.varint(kMaxLayers);
    require_valid(layer_count > 0, "a state with no layers");

    const size_t n_tensors = 2 * layer_count;
    while (shape.tensors.size() < n_tensors) {
        const size_t n_alike = in.varint(n_tensors - shape.tensors.size());
        TensorShape tensor;
        tensor.type = static_cast<int32_t>(in.varint(INT32_MAX));
        tensor.row_bytes = in.varint(kMaxRowBytes);
        require_valid(n_alike > 0, "an empty run of tensors");
        shape.tensors.insert(shape.tensors.end(), n_alike, tensor);
    }

    // No K is empty, and either every V is or none is.
    for (size_t layer = 0; layer < layer_count; ++layer) {
        const bool has_k = shape.tensors[layer].row_bytes > 0;
        const bool has_v = shape.tensors[layer_count + layer].row_bytes > 0;
        require_valid(has_k && has_v == shape.has_values(), "an empty tensor");
    }
    return shape;
}

} // namespace kvseq::state
