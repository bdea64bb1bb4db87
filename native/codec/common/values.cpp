#include "codec/common/values.h"

#include "base/cpu.h"

#include <array>
#include <cmath>

namespace kvseq::codec {
namespace {

// K's or V's share of a slice.
struct Side {
    state::Columns columns;
    int32_t type;
    size_t offset, width, hadamard; // in values
};

std::array<Side, 2> sides_of(const state::Kv &kv, const Slice &slice) {
    const auto side = [&](size_t tensor, size_t head, size_t offset, size_t block) {
        const int32_t type = kv.shape.tensors[tensor].type;
        const size_t bytes = type == state::kTypeF16 ? 2 * head : kv.converter->bytes_for(type, head);
        return Side{
            {tensor, slice.first_head * bytes, slice.n_heads * bytes}, type, offset, slice.n_heads * head, block};
    };
    return {side(slice.layer, slice.head_k, 0, kv.shape.hadamard_k),
            side(kv.shape.n_layers() + slice.layer, slice.head_v, slice.width_k(), kv.shape.hadamard_v)};
}

uint16_t *scratch(size_t bytes) {
    thread_local std::vector<uint16_t> halves;
    halves.resize(std::max(halves.size(), count_of(bytes, 2)));
    return halves.data();
}

} // namespace

void read_values(const state::Kv &kv, const Slice &slice, size_t first, size_t count, Rows<float> out) {
    for (const Side &side : sides_of(kv, slice)) {
        const Rows<uint16_t> raw{scratch(count * side.columns.size), side.columns.size / 2}; // every block size is even
        kv.read(side.columns, first, count, raw.data, side.columns.size);
        for (size_t t = 0; t < count; ++t) {
            side.type == state::kTypeF16 ? kernels::f16_to_f32(raw[t], out[t] + side.offset, side.width)
                                         : kv.converter->to_floats(side.type, raw[t], out[t] + side.offset, side.width);
            hadamard(out[t] + side.offset, side.width, side.hadamard);
        }
    }
}

void write_values(const state::Kv &kv, const Slice &slice, size_t first, size_t count, Rows<float> in) {
    for (const Side &side : sides_of(kv, slice)) {
        const Rows<uint16_t> raw{scratch(count * side.columns.size), side.columns.size / 2};
        for (size_t t = 0; t < count; ++t) {
            hadamard(in[t] + side.offset, side.width, side.hadamard);
            side.type == state::kTypeF16
                ? kernels::f32_to_f16(in[t] + side.offset, raw[t], side.width)
                : kv.converter->from_floats(side.type, in[t] + side.offset, raw[t], side.width);
        }
        kv.write(side.columns, first, count, raw.data, side.columns.size);
    }
}

size_t exact_size(const state::Kv &kv, const Slice &slice) {
    const auto [k, v] = sides_of(kv, slice);
    return k.columns.size + v.columns.size;
}

void read_exact(const state::Kv &kv, const Slice &slice, size_t position, uint8_t *out) {
    for (const Side &side : sides_of(kv, slice)) {
        kv.read(side.columns, position, 1, out, 0);
        out += side.columns.size;
    }
}

void write_exact(const state::Kv &kv, const Slice &slice, size_t position, const uint8_t *in) {
    for (const Side &side : sides_of(kv, slice)) {
        kv.write(side.columns, position, 1, in, 0);
        in += side.columns.size;
    }
}

void hadamard(float *values, size_t count, size_t block) {
    if (block == 0) {
        return;
    }
    vectorized([=] {
        for (size_t half = 1; half < block; half *= 2) {
            for (size_t start = 0; start < count; start += 2 * half) {
                for (size_t i = start; i < start + half; ++i) {
                    const float a = values[i], b = values[i + half];
                    values[i] = a + b;
                    values[i + half] = a - b;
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
