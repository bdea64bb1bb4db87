// How large a calibration is: its corpus, its profile, and the time, memory and disk space that it will take.
#pragma once

#include "calibrate/cache_geometries.h"
#include "calibrate/corpus.h"
#include "codec/common/profile_dims.h"

namespace kvseq::calibrate {

// Each fitted document is continued this many times.
constexpr size_t kTailsPerDocument = 2;

// The sets of maps that a calibration may fit.
enum class FitKind : uint8_t {
    full,       // for the full attention cache
    window,     // for the sliding window, in the same profile
    with_draft, // for the full attention cache with a draft model's KV to predict from, in a profile of their own
};

// Returns how many tokens of each document to prefill in a context of that size. Throws KVSEQ_ERR_ARGUMENT if it is
// too small.
size_t choose_prefix_length(size_t n_ctx);

class Plan {
  public:
    // A calibration that adopts a profile fits on no documents.
    Plan(const LlamaModel &model, CacheGeometries caches, size_t n_prefix, const CalibrationOptions &options,
         bool is_adopting);

    const CorpusPlan &corpus() const { return corpus_; }
    // As set_steps() takes it. Adopted maps count as fitted on the default amount of text.
    double max_step_share() const;

    codec::ProfileDims dims(FitKind kind) const;

    // These return costs, as Progress counts them. The first three are those of a whole phase.
    double writing_cost() const;
    double prefill_cost() const;
    double sensitivity_cost() const;
    double fitting_cost_per_token(FitKind kind) const;
    double total_cost() const;

    // Returns the memory that the largest phase needs, besides the model's.
    uint64_t memory_bytes() const;
    // Returns the size of the workspace and the profiles.
    uint64_t disk_bytes() const;

  private:
    const codec::Geometry &geometry(FitKind kind) const;
    double fit_cost(FitKind kind) const;
    uint64_t stream_bytes() const;
    uint64_t fitting_bytes() const;
    uint64_t profile_bytes() const;

    const CacheGeometries caches_;
    const uint64_t n_weights_;
    const uint64_t n_vocabulary_;
    const uint64_t n_stream_values_; // the width of the residual stream, times the layers
    const size_t n_prefix_;
    CorpusPlan corpus_;
};

} // namespace kvseq::calibrate
