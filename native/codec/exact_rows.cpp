#include "codec/exact_rows.h"

#include "codec/lossless.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

constexpr int32_t kTypeQ4_1 = 3, kTypeQ5_1 = 7; // ggml's numbers; these have a minimum beside the scale
constexpr size_t kMostRowBytes = 1 << 18, kMostLead = 4;

} // namespace

ExactRows ExactRows::from(const state::Kv &kv, size_t tensor, size_t first, size_t count) {
    const auto [type, row_bytes] = kv.shape.tensors[tensor];
    ExactRows exact{row_bytes, 0, 0, std::vector<uint16_t>(count_of(count * row_bytes, 2))};
    kv.read(kv.all_of(tensor), first, count, exact.rows.data(), row_bytes);
    if (type == state::kTypeF16 && row_bytes % 2 == 0) {
        return exact;
    }
    const size_t value = kv.converter ? kv.converter->bytes_for(type, 1) : 0;
    const size_t block = value || !kv.converter ? value : kv.converter->bytes_for(type, 32);
    exact.block = block && row_bytes % block == 0 ? block : 1;
    exact.lead = std::min<size_t>(exact.block, value || type == kTypeQ4_1 || type == kTypeQ5_1 ? 4 : 2);
    return exact;
}

Bytes ExactRows::encode(size_t count) const {
    Writer out;
    out.varint(row_bytes);
    out.varint(block);
    if (block == 0) {
        out.raw(encode_halves(rows.data(), count, row_bytes / 2));
        return std::move(out.bytes);
    }
    Writer leads, rest;
    const auto *at = reinterpret_cast<const uint8_t *>(rows.data());
    for (const uint8_t *end = at + count * row_bytes; at < end; at += block) {
        leads.raw({at, lead});
        rest.raw({at + lead, block - lead});
    }
    out.varint(lead);
    out.block(encode_bytes(leads.bytes, lead));
    out.raw(encode_bytes(rest.bytes, 1));
    return std::move(out.bytes);
}

ExactRows ExactRows::decode(View section, size_t count) {
    Reader in(section);
    ExactRows exact;
    const size_t row_bytes = exact.row_bytes = in.varint(kMostRowBytes), block = exact.block = in.varint(row_bytes);
    require_sound(row_bytes > 0 && row_bytes % (block ? block : 2) == 0, "an impossible row size");
    exact.rows.resize(count_of(count * row_bytes, 2));
    if (block == 0) {
        decode_halves(in.rest(), count, row_bytes / 2, exact.rows.data());
        return exact;
    }
    const size_t lead = exact.lead = in.varint(std::min(block, kMostLead)), n_blocks = count * row_bytes / block;
    require_sound(lead > 0, "blocks with no lead");
    Bytes leads(n_blocks * lead), rest(n_blocks * (block - lead));
    decode_bytes(in.block(), leads.data(), leads.size());
    decode_bytes(in.rest(), rest.data(), rest.size());
    auto *at = reinterpret_cast<uint8_t *>(exact.rows.data());
    for (size_t i = 0; i < n_blocks; ++i) {
        at = std::copy_n(rest.data() + i * (block - lead), block - lead, std::copy_n(&leads[i * lead], lead, at));
    }
    return exact;
}

} // namespace kvseq::codec
