// A chunk's payload: a header that says how the chunk was coded, and one section for each stage or tensor.
//
// The stored format fixes this layout. docs/format.md specifies it.
#pragma once

#include "base/bytes.h"
#include "base/digest.h"

#include <vector>

namespace kvseq::codec {

// How a chunk was coded. The numbers are stored, so a new method goes at the end.
enum class Method : uint8_t {
    lossless,      // codec/lossless/
    uncalibrated,  // codec/lossy/, without a profile
    calibrated_v1, // codec/lossy/, with a profile of version 1
    calibrated,    // codec/lossy/, with a profile of version 2, and a step for each row of each stage
};
constexpr Method kNewestMethod = Method::calibrated;

constexpr bool uses_profile(Method method) { return method == Method::calibrated_v1 || method == Method::calibrated; }

// Step scales are stored as whole numbers, and this one leaves the step as it is.
constexpr uint8_t kFullStepScale = 16;

struct Payload {
    Method method = Method::lossless;
    // What the method needs to know of the model: the profile's id if it is calibrated, and a Geometry if it is
    // uncalibrated. A lossless payload has no basis.
    View basis;
    // The quantizer's step. Only a calibrated payload has one here: uncalibrated sections have one for each head.
    float step = 0;
    // Pairs of bytes: a row, and the step scale of all rows since the previous pair's, up to and including that one.
    // Rows after the last pair keep the full step. Only Method::calibrated_v1 has any.
    Bytes step_scales;
    // The likely ends, in the chunk or soon after it, before which rows have finer steps. Only Method::calibrated has
    // any, and decoding does not need them.
    std::vector<uint32_t> ends;
    // A delta needs positions [base_begin, base_end) of its DeltaReference. `base_end` is 0 in any other chunk.
    uint32_t base_begin = 0;
    uint32_t base_end = 0;
    // In a delta, the row at position p is predicted from the reference's row at p + shift.
    int32_t shift = 0;
    std::vector<View> sections;

    // Parses a payload. The result points into `coded`. Throws KVSEQ_ERR_FORMAT.
    static Payload read(View coded);
    Bytes write() const;

    bool is_delta() const { return base_end != 0; }
    // Whether both payloads have the same method and basis, so that one can be predicted from the other.
    bool is_coded_like(const Payload &other) const;
    // The id of the profile that decoding needs, or zero if it needs none.
    Digest profile_id() const;
};

} // namespace kvseq::codec
