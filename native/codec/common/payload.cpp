#include "codec/common/payload.h"

#include <algorithm>

namespace kvseq::codec {
namespace {

// Real steps are near 1. The limit only keeps infinity and absurd values out of the arithmetic.
constexpr float kMaxStep = 1e6F;

// Enough room for the whole payload in nearly all cases, so that its sections are copied once.
size_t estimate_size(const Payload &payload) {
    constexpr size_t kHeaderBytes = 32;
    constexpr size_t kLengthBytes = 4;
    size_t size = kHeaderBytes + payload.basis.size + payload.step_scales.size();
    for (const View &section : payload.sections) {
        size += kLengthBytes + section.size;
    }
    return size;
}

std::vector<uint32_t> read_ends(View coded) {
    std::vector<uint32_t> ends;
    for (Reader in(coded); in.left() > 0;) {
        ends.push_back(in.varint(INT32_MAX));
    }
    return ends;
}

Bytes write_ends(const std::vector<uint32_t> &ends) {
    Writer out;
    for (const uint32_t end : ends) {
        out.varint(end);
    }
    return std::move(out.bytes);
}

} // namespace

Payload Payload::read(View coded) {
    Reader in(coded);
    Payload payload;
    const uint64_t method = in.varint();
    require_supported("coding method", method, static_cast<uint64_t>(kNewestMethod));
    payload.method = static_cast<Method>(method);
    payload.basis = in.block();
    payload.step = in.get<float>();
    require_valid(payload.step >= 0 && payload.step < kMaxStep, "a chunk's quantizer step is out of range");
    if (payload.method == Method::calibrated) {
        payload.ends = read_ends(in.block());
    } else {
        payload.step_scales = in.block().copy();
    }
    payload.base_end = in.varint(INT32_MAX);
    if (payload.is_delta()) {
        payload.base_begin = in.varint(payload.base_end - 1);
        payload.shift = unzigzag(in.varint(UINT32_MAX));
    }
    while (in.left() > 0) {
        payload.sections.push_back(in.block());
    }
    return payload;
}

Bytes Payload::write() const {
    Writer out;
    out.bytes.reserve(estimate_size(*this));
    out.put(method);
    out.block(basis);
    out.put(step);
    out.block(method == Method::calibrated ? write_ends(ends) : step_scales);
    out.varint(base_end);
    if (is_delta()) {
        out.varint(base_begin);
        out.varint(zigzag(shift));
    }
    for (const View &section : sections) {
        out.block(section);
    }
    return std::move(out.bytes);
}

bool Payload::is_coded_like(const Payload &other) const {
    return method == other.method && basis.size == other.basis.size &&
           std::equal(basis.data, basis.data + basis.size, other.basis.data);
}

Digest Payload::profile_id() const {
    if (!uses_profile(method)) {
        return {};
    }
    return Reader(basis).get<Digest>();
}

} // namespace kvseq::codec
