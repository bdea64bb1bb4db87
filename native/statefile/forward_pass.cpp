#include "statefile/forward_pass.h"

#include "base/log.h"
#include "llama/forward.h"
#include "model/geometry.h"
#include "model/ggml_types.h"
#include "statefile/forward_info.h"

namespace kvseq {
namespace {

constexpr const char *kWhyNoReplay = "a state does not say which LongRoPE factors its context had";

// Only a context with the long factors can have held more tokens than get the short ones.
bool can_replay(const ModelOptions &model, const ModelFacts &facts, const Tokens &tokens) {
    return !facts.has_long_rope || tokens.size() > max_short_rope_context(model, facts);
}

Tokens required_tokens(const state::Layout &layout) {
    if (layout.head.tokens.size() < layout.n_tokens) {
        fail(KVSEQ_ERR_FORMAT, "a ", state::name_of(layout.head.form),
             " lacks its tokens, which `replay` and the draft and topk predictors need: save the state to a file");
    }
    return prefix_of(layout.head.tokens, layout.n_tokens);
}

Digest draft_model_digest(const Settings &settings) {
    return FileDigests(settings.store.open()).of(settings.for_draft_model().model.path, "draft model");
}

state::Kv attention_in(View state, const state::Shape &shape) {
    std::optional<state::Kv> kv = state::parse(state, shape.has_values()).kv;
    require_valid(kv && kv->shape == shape, "a state's head does not fit its body");
    add_converter(*kv);
    return *kv;
}

// The KV that a predictor gives, with the bytes that it points into.
struct Prediction {
    state::Built state;
    codec::SideInformation side_information;
};

Prediction run_predictor(const Settings &settings, const ForwardInfo &forward, const Tokens &tokens) {
    std::optional<LlamaModel> draft_model;
    if (forward.draft_weights) {
        draft_model.emplace(settings.for_draft_model().model, settings.compute);
    }
    Prediction prediction;
    if (forward.predictor == Predictor::draft) {
        prediction.state = compute_kv(draft_model.value(), tokens);
        prediction.side_information.kind = codec::SideInformation::Kind::draft;
    } else {
        const LlamaModel model(settings.model, settings.compute);
        const LlamaModel &proposer = draft_model ? *draft_model : model;
        prediction.state = compute_expected_kv(model, proposer, tokens, forward.top_k);
        prediction.side_information.kind = codec::SideInformation::Kind::expected;
    }
    prediction.side_information.kv = prediction.state.kv;
    return prediction;
}

// Returns nothing if the result has drifted.
std::optional<Buffer<uint8_t>> unpack_with_predictor(const Settings &settings, const ModelFacts &facts,
                                                     const codec::Container &container, const ForwardInfo &forward,
                                                     Profiles &profiles, Pool &pool) {
    if (forward.draft_weights && forward.draft_weights != draft_model_digest(settings)) {
        fail(KVSEQ_ERR_MODEL, "the .kvsq file was predicted from another draft model: its weights are ",
             forward.draft_weights.hex());
    }
    const bool is_complete =
        forward.predictor == Predictor::draft ? forward.draft_weights != Digest() : forward.top_k > 0;
    require_valid(is_complete, "an impossible predictor");

    const state::Shape &shape = container.layout.shape;
    const Prediction prediction = run_predictor(settings, forward, required_tokens(container.layout));
    Buffer<uint8_t> state =
        codec::unpack(container, profiles.source(), &converter(), pool, &prediction.side_information);
    const codec::Geometry geometry = geometry_of(facts, shape);
    const state::Kv kv = attention_in(state.view(), shape);
    if (!geometry.fits(kv) || forward.has_drifted(geometry, kv)) {
        return std::nullopt;
    }
    return state;
}

// Builds the file's state around the KV of a new prefill.
Buffer<uint8_t> replay(const Settings &settings, codec::Container container, Profiles &profiles, Pool &pool) {
    const state::Shape &shape = container.layout.shape;
    const Tokens tokens = required_tokens(container.layout);
    const state::Built computed = compute_kv(LlamaModel(settings.model, settings.compute), tokens);
    if (computed.kv.shape != shape) {
        fail(KVSEQ_ERR_MODEL, "the model now makes a state of another shape than the file's");
    }
    container.chunks.clear(); // so that its attention unpacks as zeros
    Buffer<uint8_t> state = codec::unpack(container, profiles.source(), &converter(), pool);
    attention_in(state.view(), shape).copy_from(computed.kv, 0, tokens.size());
    return state;
}

} // namespace

Settings with_cache_types_of(const state::Shape &shape, Settings settings) {
    set_cache_types(settings.model.context, shape);
    return settings;
}

Bytes pack_for_replay(const Settings &settings, const StateToPack &input, const codec::EncodeParams &params, Pool &pool,
                      const ReleaseInput &release) {
    const Digest &weights = input.identity.weights;
    if (!can_replay(settings.model, input.facts, required_tokens(input.parsed.layout))) {
        note(kWhyNoReplay, ", so it is kept losslessly");
        return codec::pack(input.bytes, input.parsed, weights, codec::EncodeParams(), pool, release);
    }
    ForwardInfo forward;
    forward.profile_key = input.identity.profile_key();
    return codec::with_forward(codec::pack(input.bytes, input.parsed, weights, params, pool), forward.write());
}

Bytes pack_with_predictor(const Settings &settings, const StateToPack &input, codec::EncodeParams params,
                          Profiles &profiles, Pool &pool) {
    ForwardInfo forward;
    forward.predictor = settings.cache.predictor;
    forward.top_k = settings.cache.top_k;
    forward.profile_key = input.identity.profile_key();
    const bool reads_draft_kv = forward.predictor == Predictor::draft;
    if (reads_draft_kv || !settings.draft_model.empty()) { // for topk, a draft model only ranks the tokens
        forward.draft_weights = draft_model_digest(settings);
    }

    const std::vector<Digest> keys = input.identity.profile_keys(reads_draft_kv ? forward.draft_weights : Digest());
    use_profile(params, profiles.current_for_file(keys), settings.cache.kl);
    if (!params.profile) {
        fail(KVSEQ_ERR_PROFILE, "this predictor needs a profile: run `kvseq calibrate -m MODEL",
             reads_draft_kv ? " -md DRAFT" : "", "` first");
    }
    const Prediction prediction = run_predictor(settings, forward, required_tokens(input.parsed.layout));
    params.side_information = &prediction.side_information;
    const Bytes packed = codec::pack(input.bytes, input.parsed, input.identity.weights, params, pool);

    const auto same_profile = [&](const Digest &) { return params.profile; };
    const Buffer<uint8_t> decoded =
        codec::unpack(codec::Container::read(packed), same_profile, &converter(), pool, params.side_information);
    const state::Kv &original = *input.parsed.kv;
    forward.take_samples(params.geometry, original, attention_in(decoded.view(), original.shape));
    return codec::with_forward(packed, forward.write());
}

Buffer<uint8_t> unpack_with_forward_pass(const Settings &given, const codec::Container &container, Profiles &profiles,
                                         Pool &pool) {
    require_valid(!container.is_opaque(), "a forward pass for an opaque state");
    const Settings settings = with_cache_types_of(container.layout.shape, given);
    const ModelFacts facts = ModelFacts::read(settings.model);
    const ForwardInfo forward = ForwardInfo::read(container.forward);
    const std::vector<Digest> keys = Identity::of(settings, facts).profile_keys();
    if (std::find(keys.begin(), keys.end(), forward.profile_key) == keys.end()) {
        fail(KVSEQ_ERR_MODEL,
             "decoding this file runs the model, with the adapters and RoPE flags that `compress` had");
    }

    if (container.level != Level::replay) {
        if (auto state = unpack_with_predictor(settings, facts, container, forward, profiles, pool)) {
            return std::move(*state);
        }
        if (!can_replay(settings.model, facts, required_tokens(container.layout))) {
            fail(KVSEQ_ERR_MODEL, "this build or back end computes the predictor differently, and ", kWhyNoReplay);
        }
        note("this build or back end computes the predictor differently, so the state is rebuilt from its tokens");
    }
    return replay(settings, container, profiles, pool);
}

} // namespace kvseq
