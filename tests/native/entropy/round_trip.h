// A check that the tests of every lossless coder share.
#pragma once

#include "base/bytes.h"
#include "fixtures/native/check.h"

namespace kvseq::test {

// Checks that every instruction set writes the same bytes, and decodes them to `input`. Returns those bytes.
// `encode()` gives the bytes, and `decode(bytes, output)` fills an array of the input's size.
template <class T, class Encode, class Decode>
Bytes check_round_trip(const std::vector<T> &input, const Encode &encode, const Decode &decode) {
    constexpr T kUnwritten = 77; // With zeros, a decoder that skipped some of its output could pass.
    use_isa(Isa::scalar);
    Bytes coded = encode();
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        CHECK(isa == Isa::scalar || encode() == coded);
        std::vector<T> output(input.size(), kUnwritten);
        decode(coded, output.data());
        CHECK(output == input);
    }
    return coded;
}

} // namespace kvseq::test
