#include "base/bytes.h"

namespace kvseq {

void write_tokens(Writer &out, const Tokens &tokens) {
    uint32_t used_bits = 1; // The width is never 0, so that a list's size in bytes bounds its length.
    for (const int32_t token : tokens) {
        used_bits |= static_cast<uint32_t>(token);
    }
    const int width = bit_width(used_bits);

    BitWriter packed;
    for (const int32_t token : tokens) {
        packed.bits(static_cast<uint32_t>(token), width);
    }
    out.varint(tokens.size());
    out.varint(width);
    out.raw(packed.finish());
}

Tokens read_tokens(Reader &in) {
    const uint64_t count = in.varint(UINT32_MAX);
    const int width = static_cast<int>(in.varint(32));
    require_valid(width > 0, "a token list has a width of 0 bits");

    BitReader packed(in.take(ceil_div(count * width, 8)));
    Tokens tokens(count);
    for (int32_t &token : tokens) {
        token = static_cast<int32_t>(packed.bits(width));
    }
    return tokens;
}

} // namespace kvseq
