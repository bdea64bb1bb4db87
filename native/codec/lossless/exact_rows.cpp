#include "codec/lossless/exact_rows.h"

#include "codec/lossless/byte_codec.h"
#include "codec/lossless/f16_codec.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace kvseq::codec {

// ---- The format and the decoder. docs/format.md fixes them, under "Lossless sections". ----

namespace {

constexpr size_t kMaxFloatBytes = 4;
// Each row has a distance back to an equal row, or 0 if it is new, in Exp-Golomb of this order.
constexpr int kRepeatDistanceOrder = 0;

// Gives, for each row, the index of the distinct row that it equals. With no distances, every row is distinct.
std::vector<size_t> read_distinct_indices(View coded_distances, size_t count) {
    BitReader distances(coded_distances);
    std::vector<size_t> indices(count);
    size_t n_distinct = 0;
    for (size_t row = 0; row < count; ++row) {
        const size_t distance = coded_distances.size > 0 ? distances.golomb(kRepeatDistanceOrder) : 0;
        require_valid(distance <= row, "a row repeats one before the first");
        if (distance == 0) {
            indices[row] = n_distinct;
            ++n_distinct;
        } else {
            indices[row] = indices[row - distance];
        }
    }
    distances.finish();
    return indices;
}

// Decodes `n_blocks` blocks into `exact.rows`, and sets `exact.float_bytes`.
void decode_blocks(View coded, size_t n_blocks, ExactRows &exact) {
    Reader in(coded);
    const size_t float_bytes = in.varint(std::min(exact.block_bytes, kMaxFloatBytes));
    require_valid(float_bytes > 0, "blocks with no scale");
    const size_t quant_bytes = exact.block_bytes - float_bytes;
    Bytes floats(n_blocks * float_bytes);
    Bytes quants(n_blocks * quant_bytes);
    decode_bytes(in.block(), floats.data(), floats.size());
    decode_bytes(in.rest(), quants.data(), quants.size());

    auto *out = reinterpret_cast<uint8_t *>(exact.rows.data());
    for (size_t block = 0; block < n_blocks; ++block) {
        out = std::copy_n(floats.data() + block * float_bytes, float_bytes, out);
        out = std::copy_n(quants.data() + block * quant_bytes, quant_bytes, out);
    }
    exact.float_bytes = float_bytes;
}

// Spreads the distinct rows, which lie at the start of `exact.rows`, to every place where they occur.
void expand_repeats(const std::vector<size_t> &distinct_indices, ExactRows &exact) {
    // No row's index is greater than its own, so working backwards overwrites nothing that is still needed. Once a row
    // is in its own place, so are all before it. The first row always is.
    auto *bytes = reinterpret_cast<uint8_t *>(exact.rows.data());
    for (size_t row = distinct_indices.size() - 1; distinct_indices[row] != row; --row) {
        std::copy_n(bytes + distinct_indices[row] * exact.row_bytes, exact.row_bytes, bytes + row * exact.row_bytes);
    }
}

} // namespace

ExactRows ExactRows::decode(View section, size_t count) {
    Reader in(section);
    ExactRows exact;
    exact.row_bytes = in.varint(state::kMaxRowBytes);
    exact.block_bytes = in.varint(exact.row_bytes);
    const bool is_f16 = exact.block_bytes == 0;
    const size_t unit_bytes = is_f16 ? sizeof(uint16_t) : exact.block_bytes;
    require_valid(exact.row_bytes > 0 && exact.row_bytes % unit_bytes == 0, "an impossible row size");
    const size_t units_per_row = exact.row_bytes / unit_bytes;

    const std::vector<size_t> distinct_indices = read_distinct_indices(in.block(), count);
    const size_t n_distinct = *std::max_element(distinct_indices.begin(), distinct_indices.end()) + 1;
    exact.rows.resize(ceil_div(count * exact.row_bytes, sizeof(uint16_t)));
    if (is_f16) {
        decode_f16(in.rest(), n_distinct, units_per_row, exact.rows.data());
    } else {
        decode_blocks(in.rest(), n_distinct * units_per_row, exact);
    }
    expand_repeats(distinct_indices, exact);
    return exact;
}

size_t count_exact_sections(const state::Shape &shape) {
    return shape.has_values() ? shape.tensors.size() : shape.n_layers();
}

void decode_exact_section(const ChunkView &chunk, const std::vector<View> &sections, size_t tensor,
                          const state::Kv &out) {
    require_valid(sections.size() == count_exact_sections(out.shape), "a chunk is of another shape");
    const ExactRows decoded = ExactRows::decode(sections[tensor], chunk.count);
    require_valid(decoded.row_bytes == out.shape.tensors[tensor].row_bytes, "a chunk is of another shape");
    out.write(out.all_of(tensor), chunk.begin, chunk.used, decoded.rows.data(), decoded.row_bytes);
}

// ---- The encoder. It is free to choose how rows are cut into blocks, and which rows count as repeats. ----

namespace {

// The values of ggml_type whose blocks have an f16 minimum beside their f16 scale.
constexpr int32_t kTypeQ4_1 = 3;
constexpr int32_t kTypeQ5_1 = 7;
// Every quantized type that llama.cpp allows for a cache has this many values in a block.
constexpr size_t kValuesPerBlock = 32;

struct BlockLayout {
    size_t block_bytes;
    size_t float_bytes;
};

// A type that cannot be recognized is coded as single bytes.
BlockLayout choose_block_layout(const state::TensorShape &tensor, const state::Converter *converter) {
    constexpr BlockLayout kSingleBytes{1, 1};
    if (!converter) {
        return kSingleBytes;
    }
    const size_t value_bytes = converter->bytes_for(tensor.type, 1);
    const bool is_quantized = value_bytes == 0;
    const size_t block_bytes = is_quantized ? converter->bytes_for(tensor.type, kValuesPerBlock) : value_bytes;
    if (block_bytes == 0 || tensor.row_bytes % block_bytes != 0) {
        return kSingleBytes;
    }
    const bool has_scale_only = is_quantized && tensor.type != kTypeQ4_1 && tensor.type != kTypeQ5_1;
    return {block_bytes, std::min(block_bytes, has_scale_only ? sizeof(uint16_t) : kMaxFloatBytes)};
}

// Floats and quants have unlike statistics, so each gets a stream of its own.
Bytes encode_blocks(View blocks, size_t block_bytes, size_t float_bytes) {
    Writer floats;
    Writer quants;
    for (size_t start = 0; start < blocks.size; start += block_bytes) {
        floats.raw({blocks.data + start, float_bytes});
        quants.raw({blocks.data + start + float_bytes, block_bytes - float_bytes});
    }
    Writer out;
    out.varint(float_bytes);
    out.block(encode_bytes(floats.bytes, /*period=*/float_bytes));
    out.raw(encode_bytes(quants.bytes, /*period=*/1));
    return std::move(out.bytes);
}

struct DistinctRows {
    std::vector<uint16_t> rows;
    size_t count = 0;
    Bytes coded_distances; // empty if no row repeats
};

// The first layer's V depends on the token alone, so its rows recur.
DistinctRows remove_repeats(const ExactRows &exact, size_t count) {
    const size_t row_bytes = exact.row_bytes;
    DistinctRows distinct;
    distinct.rows.resize(exact.rows.size());
    std::unordered_map<std::string_view, size_t> latest_row;
    BitWriter distances;
    for (size_t row = 0; row < count; ++row) {
        const std::string_view bytes(reinterpret_cast<const char *>(exact.rows.data()) + row * row_bytes, row_bytes);
        const auto [entry, is_new] = latest_row.try_emplace(bytes, row);
        distances.golomb(row - entry->second, kRepeatDistanceOrder);
        entry->second = row;
        if (is_new) {
            bytes.copy(reinterpret_cast<char *>(distinct.rows.data()) + distinct.count * row_bytes, row_bytes);
            ++distinct.count;
        }
    }
    if (distinct.count < count) {
        distinct.coded_distances = distances.finish();
    }
    return distinct;
}

} // namespace

ExactRows ExactRows::from(const state::Kv &kv, size_t tensor, size_t first, size_t count) {
    const state::TensorShape &shape = kv.shape.tensors[tensor];
    ExactRows exact;
    exact.row_bytes = shape.row_bytes;
    exact.rows.resize(ceil_div(count * exact.row_bytes, sizeof(uint16_t)));
    kv.read(kv.all_of(tensor), first, count, exact.rows.data(), exact.row_bytes);

    const bool is_f16 = shape.type == state::kTypeF16 && shape.row_bytes % sizeof(uint16_t) == 0;
    if (!is_f16) {
        const BlockLayout layout = choose_block_layout(shape, kv.converter);
        exact.block_bytes = layout.block_bytes;
        exact.float_bytes = layout.float_bytes;
    }
    return exact;
}

Bytes ExactRows::encode(size_t count) const {
    const DistinctRows distinct = remove_repeats(*this, count);
    Writer out;
    out.varint(row_bytes);
    out.varint(block_bytes);
    out.block(distinct.coded_distances);
    if (block_bytes == 0) {
        out.raw(encode_f16(distinct.rows.data(), distinct.count, row_bytes / sizeof(uint16_t)));
    } else {
        out.raw(encode_blocks({distinct.rows.data(), distinct.count * row_bytes}, block_bytes, float_bytes));
    }
    return std::move(out.bytes);
}

} // namespace kvseq::codec
