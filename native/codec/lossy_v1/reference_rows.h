// Deltas. After a short edit, a prompt's KV is nearly that of the prompt it was edited from. So a token
// whose *twin* is stored there takes the twin's residual as its prediction, and mostly needs nothing more.
#pragma once

#include "codec/common/chunk.h"
#include "codec/lossy_v1/decoder.h"

#include <deque>
#include <optional>

namespace kvseq::codec {

struct Alignment {
    // For each chunk: how far its twins' positions are from its own, if it has enough of them.
    std::vector<std::optional<int32_t>> shifts;
    size_t n_twins = 0;
    uint32_t base_begin = 0, base_end = 0; // what must be decoded of the base
};

// Of positions [begin, end) of `tokens`. Only a near-duplicate aligns: one that realigns soon, and stays so.
Alignment align(const Tokens &tokens, size_t begin, size_t end, const Tokens &base);

// Decodes the bases of a run as far as prediction needs, in step with it.
class Twins {
  public:
    // Only chunks that were coded as `run` is can serve.
    Twins(const Geometry &geometry, const state::Kv &kv, const Payload &run, Pool &pool)
        : geometry_(geometry), kv_(kv), run_(run), pool_(pool) {}

    // Call for each of the run's spans in turn. `base` is null unless it is a delta.
    void add(const ChunkRange &span, const Tokens &tokens, const DeltaReference *base, int32_t shift);
    // Each row's twin at the next stage, or null; no rows if there is no base.
    std::vector<const uint16_t *> decode(size_t stage, const StageModel *model);

  private:
    struct Source {
        const DeltaReference *base;
        Chain chain;
        std::unique_ptr<Run> run; // null until a row has its twin here
    };

    const Geometry &geometry_;
    const state::Kv &kv_;
    const Payload &run_;
    Pool &pool_;
    std::deque<Source> sources_;
    std::vector<std::pair<const Run *, size_t>> rows_;
};

} // namespace kvseq::codec
