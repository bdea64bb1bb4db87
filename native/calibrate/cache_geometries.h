// The caches that a calibration fits, found by probing the model.
#pragma once

#include "codec/common/geometry.h"
#include "llama/model.h"

namespace kvseq::calibrate {

// A cache that the calibration does not have is a geometry with no layers.
struct CacheGeometries {
    codec::Geometry full;     // the layers that attend to every position
    codec::Geometry window;   // the layers with a sliding window
    codec::Geometry draft_kv; // a draft model's cache, from which `full` is predicted

    bool has_window() const { return !window.layers.empty(); }
    bool has_draft_kv() const { return !draft_kv.layers.empty(); }
    // These return the size of one token in the model's own caches, the second as f16.
    size_t values_per_token() const { return full.n_values() + window.n_values(); }
    uint64_t bytes_per_token() const { return sizeof(uint16_t) * values_per_token(); }
};

// Throws KVSEQ_ERR_MODEL unless the model has an attention cache that the codec can read.
codec::Geometry probe_full_geometry(const LlamaModel &model, const llama_context_params &params);

// Returns no layers, unless the model has a sliding window that the codec can read, and no recurrent state beside it.
codec::Geometry probe_window_geometry(const LlamaModel &model, const llama_context_params &params);

// As probe_full_geometry(), but with the layers cut into slices that are narrow enough to predict from.
codec::Geometry probe_draft_geometry(const LlamaModel &draft_model, uint32_t n_ctx);

} // namespace kvseq::calibrate
