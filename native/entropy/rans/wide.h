// rANS of one stream whose distribution changes with every symbol: for tokens, which are few.
#pragma once

#include "base/bytes.h"

namespace kvseq::rans {

// A symbol owns slots [start, start + count) of `total`, which is at most 2^31.
struct Share {
    uint32_t start = 0, count = 0, total = 0;
};

Bytes encode_wide(const std::vector<Share> &symbols);

// Any stream is safe to pass; damage may throw KVSEQ_ERR_FORMAT.
class WideDecoder {
  public:
    explicit WideDecoder(View stream);
    // The slot that the next symbol owns.
    uint32_t peek(uint32_t total) const;
    void take(Share symbol);
    void finish() const;

  private:
    Reader in_;
    uint64_t state_ = 0;
};

} // namespace kvseq::rans
