#include "cache/raw_chunk.h"

#include "codec/common/chunk.h"

#include <algorithm>

namespace kvseq {
namespace {

void write_description(Writer &out, const RawChunk::Description &description) {
    description.shape.write(out);
    Writer geometry;
    if (description.geometry.is_supported()) {
        description.geometry.write(geometry);
    }
    out.block(geometry.bytes);
    out.varint(description.profile_keys.size());
    out.raw(description.profile_keys);
    out.varint(description.ends.size());
    out.raw(description.ends);
}

RawChunk::Description read_description(Reader &in) {
    RawChunk::Description description;
    description.shape = state::Shape::read(in);
    if (Reader geometry(in.block()); geometry.left() > 0) {
        description.geometry = codec::Geometry::read(geometry);
    }
    description.profile_keys = in.array<Digest>(in.varint());
    description.ends = in.array<uint32_t>(in.varint());
    return description;
}

void read_rows_into(const state::Kv &out, store::PayloadStream &payload, uint32_t end) {
    const store::Header &header = payload.header();
    const size_t count = header.tokens.size();
    const uint64_t rows_bytes = count * out.shape.token_bytes();
    codec::require_chunk_shape(header.begin >= out.begin && header.begin < end && rows_bytes < payload.left());
    Bytes scratch(payload.left() - rows_bytes);
    payload.read(scratch.data(), scratch.size());
    Reader in(scratch);
    codec::require_chunk_shape(read_description(in).shape == out.shape && in.left() == 0);

    for (size_t tensor = 0; tensor < out.shape.tensors.size(); ++tensor) {
        const size_t row_bytes = out.shape.tensors[tensor].row_bytes;
        if (uint8_t *rows = out.contiguous_rows(tensor, header.begin); rows && end == header.end()) {
            payload.read(rows, count * row_bytes);
        } else {
            scratch.resize(count * row_bytes);
            payload.read(scratch.data(), scratch.size());
            out.write(out.all_of(tensor), header.begin, end - header.begin, scratch.data(), row_bytes);
        }
    }
}

} // namespace

RawChunk RawChunk::read(const store::Record &record) {
    Reader in(record.payload);
    RawChunk chunk;
    chunk.description = read_description(in);
    chunk.begin = record.header.begin;
    chunk.count = record.header.tokens.size();
    for (const state::TensorShape &tensor : chunk.description.shape.tensors) {
        chunk.tensors.push_back(in.take(uint64_t{chunk.count} * tensor.row_bytes));
    }
    const bool crosses_boundary = chunk.begin % codec::kChunkTokens + chunk.count > codec::kChunkTokens;
    require_valid(in.left() == 0 && !crosses_boundary, "a raw chunk has the wrong length");
    return chunk;
}

Bytes RawChunk::write(const Description &description, const state::Kv &kv, uint32_t begin, uint32_t count) {
    Writer out;
    write_description(out, description);
    size_t offset = out.bytes.size();
    out.bytes.resize(offset + count * kv.shape.token_bytes());
    for (size_t tensor = 0; tensor < kv.shape.tensors.size(); ++tensor) {
        const size_t row_bytes = kv.shape.tensors[tensor].row_bytes;
        kv.read(kv.all_of(tensor), begin, count, out.bytes.data() + offset, row_bytes);
        offset += count * row_bytes;
    }
    return std::move(out.bytes);
}

void RawChunk::copy_to(const state::Kv &out, uint32_t end) const {
    codec::require_chunk_shape(out.shape == description.shape && begin >= out.begin && end <= out.end());
    for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
        const size_t row_bytes = out.shape.tensors[tensor].row_bytes;
        out.write(out.all_of(tensor), begin, std::min(end - begin, count), tensors[tensor].data, row_bytes);
    }
}

Bytes RawChunk::shortened(uint32_t n_tokens) const {
    Writer out;
    write_description(out, description);
    for (const View &rows : tensors) {
        out.raw({rows.data, rows.size / count * n_tokens});
    }
    return std::move(out.bytes);
}

bool read_raw_chunk_into(const state::Kv &out, const Path &file, uint32_t end) {
    try {
        store::PayloadStream payload(file);
        if (payload.header().coding != store::Coding::raw || payload.header().end() < end) {
            return false;
        }
        read_rows_into(out, payload, end);
        return true;
    } catch (const Error &) {
        return false;
    }
}

} // namespace kvseq
