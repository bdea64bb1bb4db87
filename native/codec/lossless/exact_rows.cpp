#include "codec/lossless/exact_rows.h"

#include "codec/lossless/lossless.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

namespace kvseq::codec {
namespace {

constexpr int32_t kTypeQ4_1 = 3, kTypeQ5_1 = 7; // ggml's numbers; these have a minimum beside the scale
constexpr size_t kMostLead = 4;

Bytes encode_blocks(View blocks, size_t block, size_t lead) {
    Writer leads, rest, out;
    for (size_t at = 0; at < blocks.size; at += block) {
        leads.raw({blocks.data + at, lead});
        rest.raw({blocks.data + at + lead, block - lead});
    }
    out.varint(lead);
    out.block(encode_bytes(leads.bytes, lead));
    out.raw(encode_bytes(rest.bytes, 1));
    return std::move(out.bytes);
}

// Returns the lead.
size_t decode_blocks(View coded, size_t block, uint8_t *out, size_t n_blocks) {
    Reader in(coded);
    const size_t lead = in.varint(std::min(block, kMostLead));
    require_sound(lead > 0, "blocks with no lead");
    Bytes leads(n_blocks * lead), rest(n_blocks * (block - lead));
    decode_bytes(in.block(), leads.data(), leads.size());
    decode_bytes(in.rest(), rest.data(), rest.size());
    for (size_t i = 0; i < n_blocks; ++i) {
        out = std::copy_n(rest.data() + i * (block - lead), block - lead, std::copy_n(&leads[i * lead], lead, out));
    }
    return lead;
}

// For each row, which of the coded ones it is.
std::vector<size_t> read_sources(View coded, size_t count) {
    BitReader distances(coded);
    std::vector<size_t> sources(count);
    for (size_t row = 0, n_distinct = 0; row < count; ++row) {
        const size_t distance = coded.size ? distances.golomb(0) : 0;
        require_sound(distance <= row, "a row repeats one before the first");
        sources[row] = distance ? sources[row - distance] : n_distinct++;
    }
    distances.finish();
    return sources;
}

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
    // The first layer's V depends on the token alone, so its rows recur.
    std::unordered_map<std::string_view, size_t> latest;
    BitWriter distances;
    std::vector<uint16_t> distinct(rows.size());
    size_t n_distinct = 0;
    for (size_t row = 0; row < count; ++row) {
        const std::string_view bytes(reinterpret_cast<const char *>(rows.data()) + row * row_bytes, row_bytes);
        const auto [entry, is_new] = latest.try_emplace(bytes, row);
        distances.golomb(row - std::exchange(entry->second, row), 0);
        if (is_new) {
            bytes.copy(reinterpret_cast<char *>(distinct.data()) + n_distinct++ * row_bytes, row_bytes);
        }
    }
    Writer out;
    out.varint(row_bytes);
    out.varint(block);
    out.block(n_distinct < count ? distances.finish() : Bytes());
    out.raw(block ? encode_blocks({distinct.data(), n_distinct * row_bytes}, block, lead)
                  : encode_f16(distinct.data(), n_distinct, row_bytes / 2));
    return std::move(out.bytes);
}

ExactRows ExactRows::decode(View section, size_t count) {
    Reader in(section);
    ExactRows exact;
    const size_t row_bytes = exact.row_bytes = in.varint(state::kMostRowBytes),
                 block = exact.block = in.varint(row_bytes);
    require_sound(row_bytes > 0 && row_bytes % (block ? block : 2) == 0, "an impossible row size");
    const std::vector<size_t> sources = read_sources(in.block(), count);
    const size_t n_distinct = *std::max_element(sources.begin(), sources.end()) + 1;
    exact.rows.resize(count_of(count * row_bytes, 2));
    auto *bytes = reinterpret_cast<uint8_t *>(exact.rows.data());
    if (block) {
        exact.lead = decode_blocks(in.rest(), block, bytes, n_distinct * row_bytes / block);
    } else {
        decode_f16(in.rest(), n_distinct, row_bytes / 2, exact.rows.data());
    }
    for (size_t row = count - 1; sources[row] != row;
         --row) { // no row's source lies after it, and the first is its own
        std::copy_n(bytes + sources[row] * row_bytes, row_bytes, bytes + row * row_bytes);
    }
    return exact;
}

size_t count_exact_sections(const state::Shape &shape) {
    return shape.has_values() ? shape.tensors.size() : shape.n_layers();
}

void decode_exact_section(const ChunkView &chunk, const std::vector<View> &sections, size_t tensor,
                          const state::Kv &out) {
    require_sound(sections.size() == count_exact_sections(out.shape), "a chunk is of another shape");
    const ExactRows decoded = ExactRows::decode(sections[tensor], chunk.count);
    require_sound(decoded.row_bytes == out.shape.tensors[tensor].row_bytes, "a chunk is of another shape");
    out.write(out.all_of(tensor), chunk.begin, chunk.used, decoded.rows.data(), decoded.row_bytes);
}

} // namespace kvseq::codec
