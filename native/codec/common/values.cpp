#include "codec/common/values.h"

#include "base/cpu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace kvseq::codec {
namespace {

// What a slice covers of one tensor: its layer's K or its layer's V.
struct TensorSlice {
    state::Columns columns; // in the cache's bytes
    int32_t type = state::kTypeF16;
    size_t offset = 0; // where the values start in a token's vector
    size_t width = 0;  // how many values there are
    size_t hadamard_block = 0;
};

TensorSlice slice_tensor(const state::Kv &kv, const Slice &slice, size_t tensor, size_t head_size) {
    TensorSlice result;
    result.type = kv.shape.tensors[tensor].type;
    const size_t head_bytes =
        result.type == state::kTypeF16 ? head_size * sizeof(uint16_t) : kv.converter->bytes_for(result.type, head_size);
    result.columns.tensor = tensor;
    result.columns.offset = slice.first_head * head_bytes;
    result.columns.size = slice.n_heads * head_bytes;
    result.width = slice.n_heads * head_size;
    return result;
}

std::array<TensorSlice, 2> k_and_v(const state::Kv &kv, const Slice &slice) {
    TensorSlice k = slice_tensor(kv, slice, slice.layer, slice.head_k);
    k.hadamard_block = kv.shape.hadamard_k;

    TensorSlice v = slice_tensor(kv, slice, kv.shape.n_layers() + slice.layer, slice.head_v);
    v.hadamard_block = kv.shape.hadamard_v;
    v.offset = slice.width_k();
    return {k, v};
}

// This thread's buffer for rows in the cache's own type. Every type's block has an even number of bytes.
Rows<uint16_t> raw_scratch(const TensorSlice &tensor, size_t n_rows) {
    thread_local std::vector<uint16_t> buffer;
    buffer.resize(std::max(buffer.size(), ceil_div(n_rows * tensor.columns.size, sizeof(uint16_t))));
    return {buffer.data(), tensor.columns.size / sizeof(uint16_t)};
}

} // namespace

void read_values(const state::Kv &kv, const Slice &slice, size_t first, size_t count, Rows<float> out) {
    for (const TensorSlice &tensor : k_and_v(kv, slice)) {
        const Rows<uint16_t> raw = raw_scratch(tensor, count);
        kv.read(tensor.columns, first, count, raw.data, tensor.columns.size);
        for (size_t row = 0; row < count; ++row) {
            float *values = out[row] + tensor.offset;
            if (tensor.type == state::kTypeF16) {
                kernels::f16_to_f32(raw[row], values, tensor.width);
            } else {
                kv.converter->to_floats(tensor.type, raw[row], values, tensor.width);
            }
            hadamard(values, tensor.width, tensor.hadamard_block);
        }
    }
}

void write_values(const state::Kv &kv, const Slice &slice, size_t first, size_t count, Rows<float> in) {
    for (const TensorSlice &tensor : k_and_v(kv, slice)) {
        const Rows<uint16_t> raw = raw_scratch(tensor, count);
        for (size_t row = 0; row < count; ++row) {
            float *values = in[row] + tensor.offset;
            hadamard(values, tensor.width, tensor.hadamard_block);
            if (tensor.type == state::kTypeF16) {
                kernels::f32_to_f16(values, raw[row], tensor.width);
            } else {
                kv.converter->from_floats(tensor.type, values, raw[row], tensor.width);
            }
        }
        kv.write(tensor.columns, first, count, raw.data, tensor.columns.size);
    }
}

size_t exact_size(const state::Kv &kv, const Slice &slice) {
    const auto [k, v] = k_and_v(kv, slice);
    return k.columns.size + v.columns.size;
}

void read_exact(const state::Kv &kv, const Slice &slice, size_t position, uint8_t *out) {
    for (const TensorSlice &tensor : k_and_v(kv, slice)) {
        kv.read(tensor.columns, position, 1, out, 0);
        out += tensor.columns.size;
    }
}

void write_exact(const state::Kv &kv, const Slice &slice, size_t position, const uint8_t *in) {
    for (const TensorSlice &tensor : k_and_v(kv, slice)) {
        kv.write(tensor.columns, position, 1, in, 0);
        in += tensor.columns.size;
    }
}

void hadamard(float *values, size_t count, size_t block) {
    if (block == 0) {
        return;
    }
    vectorized([=] {
        for (size_t stride = 1; stride < block; stride *= 2) {
            for (size_t start = 0; start < count; start += 2 * stride) {
                for (size_t i = start; i < start + stride; ++i) {
                    const float a = values[i];
                    const float b = values[i + stride];
                    values[i] = a + b;
                    values[i + stride] = a - b;
                }
            }
        }
        const float scale = 1 / std::sqrt(static_cast<float>(block));
        for (size_t i = 0; i < count; ++i) {
            values[i] *= scale;
        }
    });
}

} // namespace kvseq::codec
