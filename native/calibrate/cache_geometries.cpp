#include "calibrate/cache_geometries.h"

#include "llama/probe.h"
#include "model/geometry.h"

namespace kvseq::calibrate {
namespace {

// A stage of the codec reads about this many of a draft model's values at most, which bounds the size of its map.
constexpr size_t kMaxDraftWidth = 512;

StateFormat probe_format(const LlamaModel &model, const llama_context_params &params) {
    const LlamaContext context(model, params);
    return probe_context(context.get(), model.facts()).format;
}

bool codec_can_read(const codec::Geometry &geometry, const state::Layout &layout) {
    state::Kv empty_kv;
    empty_kv.shape = layout.shape;
    empty_kv.v_element_bytes = layout.v_element_bytes;
    return geometry.fits(empty_kv);
}

} // namespace

codec::Geometry probe_full_geometry(const LlamaModel &model, const llama_context_params &params) {
    if (const auto layout = probe_format(model, params).attention) {
        codec::Geometry geometry = geometry_of(model.facts(), layout->shape);
        if (codec_can_read(geometry, *layout)) {
            return geometry;
        }
    }
    fail(KVSEQ_ERR_MODEL, "cannot calibrate ", model.facts().name,
         ": its state has no attention cache that the codec can read, so kvseq keeps it losslessly");
}

codec::Geometry probe_window_geometry(const LlamaModel &model, const llama_context_params &params) {
    if (libllama().llama_model_n_swa(model.get()) == 0 || libllama().llama_model_is_hybrid(model.get())) {
        return {};
    }
    if (const auto layout = probe_format(model, params).window) {
        codec::Geometry geometry = window_geometry_of(model.facts())(layout->shape);
        if (codec_can_read(geometry, *layout)) {
            return geometry;
        }
    }
    return {};
}

codec::Geometry probe_draft_geometry(const LlamaModel &draft_model, uint32_t n_ctx) {
    codec::Geometry geometry = probe_full_geometry(draft_model, draft_model.context_params(n_ctx));
    while (geometry.max_stage_width() > kMaxDraftWidth && geometry.n_slices < geometry.layers[0].n_heads) {
        ++geometry.n_slices;
    }
    return geometry;
}

} // namespace kvseq::calibrate
