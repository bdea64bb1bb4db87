#include "host/packing.h"

#include "codec/container.h"
#include "host/identity.h"
#include "host/profiles.h"
#include "host/values.h"

namespace kvseq::host {
namespace {

// Leaves `parsed` with a neutral form only if that is known to mean what it seems to.
void check_state(state::Parsed &parsed, const ModelFacts &facts) {
    if (parsed.kv && !facts.fits(parsed.kv->shape)) {
        const state::Shape &shape = parsed.kv->shape;
        if (facts.plain) {
            fail(KVSEQ_ERR_MODEL, "the state is of another shape than the model: it has ", shape.n_layers(),
                 " layers of ", values_in(shape.tensors[0]), " key channels, and ", facts.name, " has ", facts.n_layers,
                 " of ", facts.n_kv_heads * facts.head_k);
        }
        parsed.kv.reset();
    }
    if (facts.plain && parsed.cut_short) {
        fail(KVSEQ_ERR_FORMAT, "the state is truncated");
    }
    if (facts.plain && parsed.damaged) {
        fail(KVSEQ_ERR_FORMAT, "the state is damaged, or of another architecture: ", parsed.obstacle);
    }
}

} // namespace

Bytes compress(const Settings &settings, View state) {
    const Digest weights = gguf_digest(settings.store(), settings.model);
    const ModelFacts facts = ModelFacts::read(settings.model, settings.rope_freq_base, settings.rope_freq_scale);
    state::Parsed parsed = state::parse(state);
    check_state(parsed, facts);

    codec::Recipe recipe{settings.kl ? Level::kl : settings.level, nullptr, 0, geometry_of(facts)};
    std::optional<Digest> uncalibrated;
    if (parsed.kv && recipe.level != Level::lossless) {
        add_converter(*parsed.kv);
        Settings actual = settings;
        actual.type_k = static_cast<ggml_type>(parsed.kv->shape.tensors.front().type);
        actual.type_v = static_cast<ggml_type>(parsed.kv->shape.tensors.back().type);
        const Digest key = Identity(actual, facts).profile_key();
        use_profile(recipe, Profiles(settings).current(key), settings.kl);
        uncalibrated = recipe.profile ? std::nullopt : std::optional(key);
    }
    Pool pool(settings.n_threads);
    Bytes packed = codec::pack(state, parsed, weights, recipe, pool);
    if (uncalibrated) {
        suggest_calibration(settings.store(), *uncalibrated);
    }
    return packed;
}

Buffer<uint8_t> decompress(const Settings &settings, View packed) {
    const Digest weights = gguf_digest(settings.store(), settings.model);
    const codec::Container container = codec::Container::read(packed);
    if (container.weights != weights) {
        fail(KVSEQ_ERR_MODEL, "the .kvsq file is of another model: its weights are ", container.weights.hex(), ", and ",
             settings.model.string(), " is ", weights.hex());
    }
    Profiles profiles(settings);
    Pool pool(settings.n_threads);
    return codec::unpack(container, profiles.source(), add_converter, pool);
}

Json inspect(View packed) {
    const codec::Container container = codec::Container::read(packed);
    const state::Layout &layout = container.layout;
    Json report{{"form", state::name_of(layout.head.form)},
                {"level", name_of(container.level)},
                {"weights", container.weights.hex()},
                {"opaque", container.pieces.empty()},
                {"bytes", packed.size},
                {"raw_bytes", container.raw_bytes}};
    if (!container.pieces.empty()) {
        const Digest profile = codec::profile_of(container.pieces[0].payload);
        const double n_values = static_cast<double>(values_per_token(layout.shape)) * layout.n_tokens;
        report.update({{"tokens", layout.n_tokens},
                       {"layers", layout.shape.n_layers()},
                       {"cache_type_k", cache_type_name(layout.shape.tensors.front().type)},
                       {"cache_type_v", cache_type_name(layout.shape.tensors.back().type)},
                       {"v_transposed", layout.v_element != 0},
                       {"chunks", container.pieces.size()},
                       {"profile", profile ? Json(profile.hex()) : Json()},
                       {"bits_per_value", 8 * static_cast<double>(packed.size) / n_values}});
    }
    return report;
}

} // namespace kvseq::host
