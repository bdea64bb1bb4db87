#include "statefile/statefile.h"

#include "base/log.h"
#include "llama/device.h"
#include "model/geometry.h"
#include "model/ggml_types.h"
#include "model/profiles.h"
#include "options/cache_types.h"
#include "statefile/forward_info.h"
#include "statefile/forward_pass.h"

namespace kvseq {
namespace {

// For other models, kvseq cannot tell a damaged state from a layout that it does not know, and keeps both losslessly.
void check_plain_transformer_state(const state::Parsed &parsed, const ModelFacts &facts) {
    if (parsed.kv && !facts.fits(parsed.kv->shape)) {
        const state::Shape &shape = parsed.kv->shape;
        fail(KVSEQ_ERR_MODEL, "the state is of another shape than the model: it has ", shape.n_layers(), " layers of ",
             values_per_row(shape.tensors[0]), " key channels, and ", facts.name, " has ", facts.n_layers, " of ",
             facts.n_kv_heads * facts.head_k);
    }
    if (parsed.is_truncated) {
        fail(KVSEQ_ERR_FORMAT, "the state is truncated");
    }
    const char *const unusable = "the state is damaged, or of another architecture: ";
    if (parsed.has_more_memory) {
        fail(KVSEQ_ERR_FORMAT, unusable, "unknown bytes after the attention cache");
    }
    if (parsed.is_damaged) {
        fail(KVSEQ_ERR_FORMAT, unusable, parsed.problem);
    }
}

// The result has a `kv` only if the state is a whole sequence, from position 0.
state::Parsed parse_checked(View state, const ModelFacts &facts) {
    state::Parsed parsed = state::parse(state, facts.has_values);
    if (facts.is_plain_transformer) {
        check_plain_transformer_state(parsed, facts);
    }
    if (parsed.kv && parsed.kv->begin != 0) {
        parsed.kv.reset();
    }
    if (parsed.kv) {
        add_converter(*parsed.kv);
    }
    return parsed;
}

Json describe_attention(const codec::Container &container, size_t n_bytes) {
    const state::Layout &layout = container.layout;
    const Digest profile = container.chunks.empty() ? Digest() : codec::profile_of(container.chunks.front().payload);
    const ForwardInfo forward = container.forward.size != 0 ? ForwardInfo::read(container.forward) : ForwardInfo();
    const double n_values = static_cast<double>(values_per_token(layout.shape)) * layout.n_tokens;
    return {{"tokens", layout.n_tokens},
            {"layers", layout.shape.n_layers()},
            {"cache_type_k", cache_type_name(layout.shape.tensors.front().type)},
            {"cache_type_v", cache_type_name(layout.shape.tensors.back().type)},
            {"v_transposed", layout.v_element_bytes != 0},
            {"chunks", container.chunks.size()},
            {"predictor", predictor_name(forward.predictor)},
            {"profile", profile ? Json(profile.hex()) : Json()},
            {"bits_per_value", 8 * static_cast<double>(n_bytes) / n_values}};
}

} // namespace

Bytes compress(const Settings &given, View state, const ReleaseInput &release) {
    FileDigests files(given.store.open());
    const Digest weights = files.of(given.model.path);
    const ModelFacts facts = ModelFacts::read(given.model);
    const state::Parsed parsed = parse_checked(state, facts);
    Pool pool(given.compute.n_threads);
    const Level level = given.cache.kl ? Level::kl : given.cache.level;
    if (!parsed.kv || level == Level::lossless) {
        return codec::pack(state, parsed, weights, codec::EncodeParams(), pool, release);
    }
    if (!state::has_hadamard_sizes(parsed.layout.dialect) && !parsed.kv->shape.is_unquantized()) {
        note("this version of llama.cpp's state does not say whether its quantized cache is rotated, so it is kept "
             "losslessly");
        return codec::pack(state, parsed, weights, codec::EncodeParams(), pool, release);
    }

    const Settings settings = with_cache_types_of(parsed.kv->shape, given);
    const Identity identity(settings.model, settings.cache, facts, files);
    codec::EncodeParams params;
    params.level = level;
    params.geometry = geometry_of(facts, parsed.kv->shape);
    params.window_geometry = window_geometry_of(facts);
    const StateToPack input{state, parsed, facts, identity};
    if (level == Level::replay) {
        return pack_for_replay(settings, input, params, pool, release);
    }
    Profiles profiles(settings.store, GgmlDevice::open(settings.compute));
    if (settings.cache.predictor != Predictor::linear) {
        return pack_with_predictor(settings, input, params, profiles, pool);
    }

    use_profile(params, profiles.current_for_file(identity.profile_keys()), settings.cache.kl);
    Bytes packed = codec::pack(state, parsed, weights, params, pool, release);
    if (!params.profile && params.geometry.fits(*parsed.kv)) {
        suggest_calibration(settings.store.open(), identity.profile_key());
    }
    return packed;
}

Buffer<uint8_t> decompress(const Settings &settings, View packed, const ReleaseInput &release,
                           const Allocator &allocate) {
    const Digest weights = FileDigests(settings.store.open()).of(settings.model.path);
    const codec::Container container = codec::Container::read(packed);
    if (container.weights != weights) {
        fail(KVSEQ_ERR_MODEL, "the .kvsq file is of another model: its weights are ", container.weights.hex(), ", and ",
             settings.model.path.string(), " is ", weights.hex());
    }
    Pool pool(settings.compute.n_threads);
    Profiles profiles(settings.store, GgmlDevice::open(settings.compute));
    if (container.forward.size != 0 || container.level == Level::replay) {
        return unpack_with_forward_pass(settings, container, profiles, pool);
    }
    return codec::unpack(container, profiles.source(), &converter(), pool, /*side_information=*/nullptr, release,
                         allocate);
}

Json inspect(View packed) {
    const codec::Container container = codec::Container::read(packed);
    Json report{{"form", state::name_of(container.layout.head.form)},
                {"level", name_of(container.level)},
                {"weights", container.weights.hex()},
                {"opaque", container.is_opaque()},
                {"bytes", packed.size},
                {"raw_bytes", container.raw_bytes}};
    if (!container.is_opaque()) {
        report.update(describe_attention(container, packed.size));
    }
    return report;
}

} // namespace kvseq
