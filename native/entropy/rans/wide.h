// rANS with one 64-bit state, for a distribution that changes with every symbol. It is slow and precise, which suits
// token ids: they are few, and some are nearly certain. docs/format.md fixes the stream under "Coded tokens".
#pragma once

#include "base/bytes.h"

namespace kvseq::rans {

// A symbol's share of its distribution: it owns the slots [start, start + count) of `total`, which is at most 2^31.
struct SlotRange {
    uint32_t start = 0;
    uint32_t count = 0;
    uint32_t total = 0;
};

Bytes encode_wide(const std::vector<SlotRange> &symbols);

// Decodes symbols in their order: peek(), find the symbol that owns that slot, and take() it.
// Any stream is safe to pass; damage may throw KVSEQ_ERR_FORMAT.
class WideDecoder {
  public:
    explicit WideDecoder(View stream);

    // Returns a slot, among `total`, that the next symbol owns.
    uint32_t peek(uint32_t total) const;
    // Moves past the next symbol.
    void take(SlotRange symbol);
    // Throws unless the stream ends here.
    void finish() const;

  private:
    Reader in_;
    uint64_t state_ = 0;
};

} // namespace kvseq::rans
