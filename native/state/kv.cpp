#include "state/kv.h"

#include <algorithm>

namespace kvseq::state {
namespace {

using Eight = uint16_t __attribute__((vector_size(16)));

// Transposes 8 by 8 16-bit elements: three rounds of interleaving rows i and i + 4.
void transpose_block(const uint8_t *from, size_t from_stride, uint8_t *to, size_t to_stride) {
    Eight rows[8], mixed[8];
    for (size_t i = 0; i < 8; ++i) {
        rows[i] = load<Eight>(from + i * from_stride);
    }
    for (int round = 0; round < 3; ++round) {
        for (size_t i = 0; i < 4; ++i) {
#ifdef __clang__
            mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
            mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
#else // GCC has clang's builtin only from version 12
            mixed[2 * i] = __builtin_shuffle(rows[i], rows[i + 4], Eight{0, 8, 1, 9, 2, 10, 3, 11});
            mixed[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + 4], Eight{4, 12, 5, 13, 6, 14, 7, 15});
#endif
        }
        std::copy_n(mixed, 8, rows);
    }
    for (size_t i = 0; i < 8; ++i) {
        put(to + i * to_stride, rows[i]);
    }
}

template <bool ToState> void copy(uint8_t *in_state, uint8_t *in_rows, size_t size) {
    std::memcpy(ToState ? in_state : in_rows, ToState ? in_rows : in_state, size);
}

template <bool ToState>
void transfer(const Kv &kv, Columns columns, size_t first, size_t count, uint8_t *rows, size_t stride) {
    first -= kv.begin;
    const auto cell = [&](size_t t) { return kv.cells.empty() ? first + t : kv.cells[first + t]; };
    uint8_t *tensor = kv.data[columns.tensor];
    if (columns.size == 0) {
        return;
    }
    if (kv.v_element == 0 || columns.tensor < kv.shape.n_layers()) {
        const size_t row_bytes = kv.shape.tensors[columns.tensor].row_bytes;
        for (size_t t = 0; t < count; ++t) {
            copy<ToState>(tensor + cell(t) * row_bytes + columns.offset, rows + t * stride, columns.size);
        }
        return;
    }

    const size_t element = kv.v_element, width = columns.size / element, channel_bytes = kv.n_tokens * element;
    uint8_t *channels = tensor + columns.offset / element * channel_bytes;
    const size_t blocked = element == 2 && kv.cells.empty() && width % 8 == 0 ? count / 8 * 8 : 0;
    for (size_t c = 0; blocked && c < width; c += 8) {
        for (size_t t = 0; t < blocked; t += 8) {
            uint8_t *in_state = channels + c * channel_bytes + 2 * (first + t), *in_rows = rows + t * stride + 2 * c;
            ToState ? transpose_block(in_rows, stride, in_state, channel_bytes)
                    : transpose_block(in_state, channel_bytes, in_rows, stride);
        }
    }
    for (size_t c = 0; c < width; ++c) {
        for (size_t t = blocked; t < count; ++t) {
            copy<ToState>(channels + c * channel_bytes + cell(t) * element, rows + t * stride + c * element, element);
        }
    }
}

} // namespace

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
    for (size_t i = 0, run = 0; i < tensors.size(); i += run) {
        for (run = 1; i + run < tensors.size() && tensors[i + run] == tensors[i];) {
            ++run;
        }
        out.varint(run);
        out.varint(tensors[i].type);
        out.varint(tensors[i].row_bytes);
    }
}

Shape Shape::read(Reader &in) {
    Shape shape;
    shape.hadamard_k = in.varint(UINT32_MAX);
    shape.hadamard_v = in.varint(UINT32_MAX);
    const size_t n_tensors = 2 * in.varint(kMostLayers);
    require_sound(n_tensors > 0, "a state with no layers");
    while (shape.tensors.size() < n_tensors) {
        const size_t run = in.varint(n_tensors - shape.tensors.size());
        TensorShape tensor;
        tensor.type = static_cast<int32_t>(in.varint(INT32_MAX));
        tensor.row_bytes = in.varint(kMostRowBytes);
        require_sound(run > 0, "an empty run of tensors");
        shape.tensors.insert(shape.tensors.end(), run, tensor);
    }
    for (size_t i = 0; i < n_tensors; ++i) {
        require_sound((shape.tensors[i].row_bytes > 0) == (i < n_tensors / 2 || shape.has_values()), "an empty tensor");
    }
    return shape;
}

void Kv::read(Columns columns, size_t first, size_t count, void *rows, size_t stride) const {
    transfer<false>(*this, columns, first, count, static_cast<uint8_t *>(rows), stride);
}

void Kv::write(Columns columns, size_t first, size_t count, const void *rows, size_t stride) const {
    transfer<true>(*this, columns, first, count, static_cast<uint8_t *>(const_cast<void *>(rows)), stride);
}

void Kv::copy_from(const Kv &other, size_t first, size_t last) const {
    constexpr size_t kRows = 64;
    Bytes rows;
    for (size_t i = 0; i < shape.tensors.size(); ++i) {
        const size_t row_bytes = shape.tensors[i].row_bytes;
        rows.resize(kRows * row_bytes);
        for (size_t at = first; at < last; at += kRows) {
            other.read(all_of(i), at, std::min(kRows, last - at), rows.data(), row_bytes);
            write(all_of(i), at, std::min(kRows, last - at), rows.data(), row_bytes);
        }
    }
}

} // namespace kvseq::state
