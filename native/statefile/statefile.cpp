#include "statefile/statefile.h"

#include "base/log.h"
#include "codec/container.h"
#include "llama/forward.h"
#include "model/geometry.h"
#include "model/identity.h"
#include "model/profiles.h"
#include "statefile/drift.h"

namespace kvseq {
namespace {

// Leaves `parsed` with a neutral form only if it is a whole sequence.
void check_state(state::Parsed &parsed, const ModelFacts &facts) {
    if (facts.plain && parsed.kv && !facts.fits(parsed.kv->shape)) {
        const state::Shape &shape = parsed.kv->shape;
        fail(KVSEQ_ERR_MODEL, "the state is of another shape than the model: it has ", shape.n_layers(), " layers of ",
             values_in(shape.tensors[0]), " key channels, and ", facts.name, " has ", facts.n_layers, " of ",
             facts.n_kv_heads * facts.head_k);
    }
    if (facts.plain && parsed.cut_short) {
        fail(KVSEQ_ERR_FORMAT, "the state is truncated");
    }
    if (facts.plain && (parsed.damaged || parsed.goes_on)) {
        fail(KVSEQ_ERR_FORMAT, "the state is damaged, or of another architecture: ",
             parsed.goes_on ? "unknown bytes after the attention cache" : parsed.obstacle);
    }
    if (parsed.kv && parsed.kv->begin != 0) {
        parsed.kv.reset();
    }
}

Settings with_types(Settings settings, const state::Shape &shape) {
    settings.type_k = static_cast<ggml_type>(shape.tensors.front().type);
    settings.type_v = shape.has_values() ? static_cast<ggml_type>(shape.tensors.back().type) : settings.type_k;
    return settings;
}

Tokens tokens_of(const state::Layout &layout) {
    if (layout.head.tokens.size() < layout.n_tokens) {
        fail(KVSEQ_ERR_FORMAT, "a ", state::name_of(layout.head.form),
             " lacks its tokens, which `replay` and the draft and topk predictors need: save the state to a file");
    }
    return first_of(layout.head.tokens, layout.n_tokens);
}

constexpr const char *kNoReplay = "a state does not say which LongRoPE factors its context had";

// Only a context with the long factors can have held more tokens than get the short ones.
bool can_replay(const Settings &settings, const ModelFacts &facts, const Tokens &tokens) {
    return !facts.has_long_rope || tokens.size() > longest_short_context(settings, facts);
}

Computed run_predictor(const Settings &settings, const Forward &forward, const Tokens &tokens) {
    const auto draft = forward.draft ? std::make_optional<LlamaModel>(settings.of_draft(), false) : std::nullopt;
    if (forward.predictor == Predictor::draft) {
        return prefill(draft.value(), tokens);
    }
    const LlamaModel model(settings, false);
    return expected_kv(model, draft ? *draft : model, tokens, forward.top_k);
}

codec::SideInformation hint_of(const Forward &forward, const Computed &computed) {
    return {forward.predictor == Predictor::draft ? codec::SideInformation::Kind::draft
                                                  : codec::SideInformation::Kind::expected,
            computed.kv};
}

state::Kv attention_of(View state, const state::Shape &shape) {
    std::optional<state::Kv> kv = state::parse(state, shape.has_values()).kv;
    require_sound(kv && kv->shape == shape, "a state's head does not fit its body");
    add_converter(*kv);
    return *kv;
}

Bytes pack_with_predictor(const Settings &settings, View state, const state::Parsed &parsed, const Identity &identity,
                          codec::EncodeParams encode_params, Pool &pool) {
    const bool drafts = settings.predictor == Predictor::draft || !settings.draft.empty();
    Forward forward{settings.predictor, settings.top_k, identity.profile_key(),
                    drafts ? gguf_digest(settings.store(), settings.of_draft().model, "draft model") : Digest()};
    const bool is_mapped = forward.predictor == Predictor::draft;
    use_profile(encode_params, Profiles(settings).current(identity.profile_keys(is_mapped ? forward.draft : Digest())),
                settings.kl);
    if (!encode_params.profile) {
        fail(KVSEQ_ERR_PROFILE, "this predictor needs a profile: run `kvseq calibrate -m MODEL",
             is_mapped ? " -md DRAFT" : "", "` first");
    }
    const Computed computed = run_predictor(settings, forward, tokens_of(parsed.layout));
    const codec::SideInformation side_information = hint_of(forward, computed);
    encode_params.side_information = &side_information;
    const Bytes packed = codec::pack(state, parsed, identity.weights, encode_params, pool);
    const Buffer<uint8_t> decoded = codec::unpack(
        codec::Container::read(packed), [&](const Digest &) { return encode_params.profile; }, &converter(), pool,
        &side_information);
    forward.take_samples(encode_params.geometry, *parsed.kv, attention_of(decoded.view(), parsed.kv->shape));
    return codec::with_forward(packed, forward.write());
}

Buffer<uint8_t> unpack_with_forward(const Settings &given, const codec::Container &container, Pool &pool) {
    const state::Layout &layout = container.layout;
    require_sound(!container.is_opaque(), "a forward pass for an opaque state");
    const Settings settings = with_types(given, layout.shape);
    const ModelFacts facts = ModelFacts::read(settings.model, settings.rope);
    const Forward forward = Forward::read(container.forward);
    if (const auto keys = Identity::of(settings, facts).profile_keys();
        !std::count(keys.begin(), keys.end(), forward.key)) {
        fail(KVSEQ_ERR_MODEL,
             "decoding this file runs the model, with the adapters and RoPE flags that `compress` had");
    }
    const Tokens tokens = tokens_of(layout);
    Profiles profiles(settings);
    if (container.level != Level::replay) {
        if (forward.draft && forward.draft != gguf_digest(settings.store(), settings.of_draft().model, "draft model")) {
            fail(KVSEQ_ERR_MODEL, "the .kvsq file was predicted from another draft model: its weights are ",
                 forward.draft.hex());
        }
        require_sound(forward.predictor == Predictor::draft ? bool(forward.draft) : forward.top_k > 0,
                      "an impossible predictor");
        const Computed computed = run_predictor(settings, forward, tokens);
        const codec::SideInformation side_information = hint_of(forward, computed);
        Buffer<uint8_t> state = codec::unpack(container, profiles.source(), &converter(), pool, &side_information);
        const codec::Geometry geometry = geometry_of(facts, layout.shape);
        const state::Kv kv = attention_of(state.view(), layout.shape);
        if (geometry.fits(kv) && !forward.has_drifted(geometry, kv)) {
            return state;
        }
        if (!can_replay(settings, facts, tokens)) {
            fail(KVSEQ_ERR_MODEL, "this build or back end computes the predictor differently, and ", kNoReplay);
        }
        note("this build or back end computes the predictor differently, so the state is rebuilt from its tokens");
    }

    const Computed computed = prefill(LlamaModel(settings, false), tokens);
    if (computed.kv.shape != layout.shape) {
        fail(KVSEQ_ERR_MODEL, "the model now makes a state of another shape than the file's");
    }
    codec::Container bare = container;
    bare.chunks.clear();
    Buffer<uint8_t> state = codec::unpack(bare, profiles.source(), &converter(), pool);
    attention_of(state.view(), layout.shape).copy_from(computed.kv, 0, tokens.size());
    return state;
}

} // namespace

Bytes compress(const Settings &settings, View state, const ReleaseInput &release) {
    const Digest weights = gguf_digest(settings.store(), settings.model);
    const ModelFacts facts = ModelFacts::read(settings.model, settings.rope);
    state::Parsed parsed = state::parse(state, facts.has_values);
    check_state(parsed, facts);
    Pool pool(settings.n_threads);
    if (!parsed.kv || (settings.level == Level::lossless && !settings.kl)) {
        if (parsed.kv) {
            add_converter(*parsed.kv);
        }
        return codec::pack(state, parsed, weights, {}, pool, release);
    }

    add_converter(*parsed.kv);
    const Settings actual = with_types(settings, parsed.kv->shape);
    const Identity identity = Identity::of(actual, facts, {{{settings.model, weights}}});
    codec::EncodeParams encode_params{settings.kl ? Level::kl : settings.level, nullptr, 0,
                                      geometry_of(facts, parsed.kv->shape)};
    encode_params.window_geometry = window_geometry(facts);
    if (encode_params.level == Level::replay) {
        if (!can_replay(settings, facts, tokens_of(parsed.layout))) {
            note(kNoReplay, ", so it is kept losslessly");
            return codec::pack(state, parsed, weights, {}, pool, release);
        }
        const Forward forward{Predictor::linear, 0, identity.profile_key()};
        return codec::with_forward(codec::pack(state, parsed, weights, encode_params, pool), forward.write());
    }
    if (settings.predictor != Predictor::linear) {
        return pack_with_predictor(actual, state, parsed, identity, encode_params, pool);
    }
    use_profile(encode_params, Profiles(settings).current(identity.profile_keys()), settings.kl);
    Bytes packed = codec::pack(state, parsed, weights, encode_params, pool, release);
    if (!encode_params.profile && encode_params.geometry.fits(*parsed.kv)) {
        suggest_calibration(settings.store(), identity.profile_key());
    }
    return packed;
}

Buffer<uint8_t> decompress(const Settings &settings, View packed, const ReleaseInput &release) {
    const Digest weights = gguf_digest(settings.store(), settings.model);
    const codec::Container container = codec::Container::read(packed);
    if (container.weights != weights) {
        fail(KVSEQ_ERR_MODEL, "the .kvsq file is of another model: its weights are ", container.weights.hex(), ", and ",
             settings.model.string(), " is ", weights.hex());
    }
    Pool pool(settings.n_threads);
    if (container.forward.size || container.level == Level::replay) {
        return unpack_with_forward(settings, container, pool);
    }
    Profiles profiles(settings);
    return codec::unpack(container, profiles.source(), &converter(), pool, nullptr, release);
}

Json inspect(View packed) {
    const codec::Container container = codec::Container::read(packed);
    const state::Layout &layout = container.layout;
    Json report{{"form", state::name_of(layout.head.form)},
                {"level", name_of(container.level)},
                {"weights", container.weights.hex()},
                {"opaque", container.is_opaque()},
                {"bytes", packed.size},
                {"raw_bytes", container.raw_bytes}};
    if (!container.is_opaque()) {
        const Digest profile = container.chunks.empty() ? Digest() : codec::profile_of(container.chunks[0].payload);
        const Predictor predictor =
            container.forward.size ? Forward::read(container.forward).predictor : Predictor::linear;
        const double n_values = static_cast<double>(values_per_token(layout.shape)) * layout.n_tokens;
        report.update({{"tokens", layout.n_tokens},
                       {"layers", layout.shape.n_layers()},
                       {"cache_type_k", cache_type_name(layout.shape.tensors.front().type)},
                       {"cache_type_v", cache_type_name(layout.shape.tensors.back().type)},
                       {"v_transposed", layout.v_element != 0},
                       {"chunks", container.chunks.size()},
                       {"predictor", std::array{"linear", "draft", "topk"}.at(static_cast<size_t>(predictor))},
                       {"profile", profile ? Json(profile.hex()) : Json()},
                       {"bits_per_value", 8 * static_cast<double>(packed.size) / n_values}});
    }
    return report;
}

} // namespace kvseq
