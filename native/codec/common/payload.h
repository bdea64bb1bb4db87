// A chunk's payload: how it was coded, and one section for each stage or tensor.
#pragma once

#include "base/bytes.h"

namespace kvseq::codec {

// The numbers are stored.
enum class Method : uint8_t { lossless, uncalibrated, calibrated };

struct Payload {
    Method method = Method::lossless;
    // The geometry, or the profile's id. A chunk predicts from those before it that have the same.
    View basis;
    float step = 0;    // with a profile
    Bytes step_scales; // pairs of bytes: up to and including that row, the step is so many 16ths of itself
    // For a delta: the positions of its base that are decoded, and how far its twins there are from its own.
    uint32_t base_begin = 0, base_end = 0;
    int32_t shift = 0;
    std::vector<View> sections;

    bool continues(const Payload &earlier) const {
        return method == earlier.method && basis.size == earlier.basis.size &&
               std::equal(basis.data, basis.data + basis.size, earlier.basis.data);
    }

    Bytes write() const {
        Writer out;
        size_t size = 32 + basis.size;
        for (const View &section : sections) {
            size += section.size + 4;
        }
        out.bytes.reserve(size);
        out.put(method);
        out.block(basis);
        out.put(step);
        out.block(step_scales);
        out.varint(base_end);
        if (base_end) {
            out.varint(base_begin);
            out.varint(zigzag(shift));
        }
        for (const View &section : sections) {
            out.block(section);
        }
        return std::move(out.bytes);
    }

    // The result points into `coded`.
    static Payload read(View coded) {
        Reader in(coded);
        Payload payload;
        const uint64_t method = in.varint();
        require_supported("coding method", method, static_cast<uint64_t>(Method::calibrated));
        payload.method = static_cast<Method>(method);
        payload.basis = in.block();
        payload.step = in.get<float>();
        require_sound(payload.step >= 0 && payload.step < 1e6F, "an impossible step");
        payload.step_scales = in.block().copy();
        payload.base_end = in.varint(INT32_MAX);
        if (payload.base_end) {
            payload.base_begin = in.varint(payload.base_end - 1);
            payload.shift = unzigzag(in.varint(UINT32_MAX));
        }
        while (in.left()) {
            payload.sections.push_back(in.block());
        }
        return payload;
    }
};

} // namespace kvseq::codec
