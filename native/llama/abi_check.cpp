#include "llama/abi_check.h"

#include "llama/locate.h"

namespace kvseq {
namespace {

// Calls a function that returns a structure, and returns nothing if that is larger than this build's. The memory for
// a returned structure comes from the caller, so a larger one overruns it: here, into bytes that are watched.
template <class Params> std::optional<Params> call_guarded(Params (*default_params)()) {
    constexpr size_t kGuardBytes = 1024;
    constexpr uint8_t kUntouched = 0xa5;
    std::vector<uint8_t> memory(sizeof(Params) + kGuardBytes, kUntouched);
    uint8_t *volatile place = memory.data(); // so that the compiler knows nothing of its size
    const Params *params = new (place) Params(default_params());
    const auto is_untouched = [](uint8_t byte) { return byte == kUntouched; };
    if (!std::all_of(memory.begin() + sizeof(Params), memory.end(), is_untouched)) {
        return std::nullopt;
    }
    return *params;
}

// In a structure of another layout, these fields may hold any bits, which only their bytes can safely show.
template <class Enum> int32_t number_in(const Enum &field) { return load<int32_t>(&field); }
bool is_false(const bool &field) { return load<uint8_t>(&field) == 0; }
bool is_true(const bool &field) { return load<uint8_t>(&field) == 1; }

bool has_expected_defaults(const llama_context_params &params) {
    const bool has_enums = number_in(params.rope_scaling_type) == -1 && number_in(params.pooling_type) == -1 &&
                           number_in(params.attention_type) == -1 && number_in(params.flash_attn_type) == -1;
    const bool has_rope = params.rope_freq_base == 0 && params.rope_freq_scale == 0 && params.yarn_ext_factor == -1 &&
                          params.yarn_beta_slow == -1 && params.yarn_orig_ctx == 0;
    const bool has_types = number_in(params.type_k) == GGML_TYPE_F16 && number_in(params.type_v) == GGML_TYPE_F16;
    const bool has_flags = is_false(params.embeddings) && is_true(params.offload_kqv) && is_true(params.swa_full) &&
                           is_false(params.kv_unified);
    const bool has_pointers = !params.cb_eval && !params.ctx_other;
    return has_enums && has_rope && has_types && has_flags && has_pointers;
}

bool has_expected_defaults(const llama_model_params &params) {
    return params.n_gpu_layers == -1 && number_in(params.split_mode) == LLAMA_SPLIT_MODE_LAYER &&
           !params.kv_overrides && is_false(params.vocab_only) && is_true(params.use_extra_bufts);
}

} // namespace

void require_same_abi(const LlamaApi &functions, const std::string &origin) {
    const std::string version = functions.llama_version();
    if (version.substr(0, version.find('-')) != KVSEQ_LLAMA_VERSION) {
        fail_without_libllama(
            join(origin, " is llama.cpp ", version, ", but kvseq was built for ", KVSEQ_LLAMA_VERSION));
    }
    // A build from between two releases has the earlier one's version. If it added or dropped a field, the defaults
    // that mean "not set" are no longer where this build expects them.
    const auto of_context = call_guarded(functions.llama_context_default_params);
    const auto of_model = call_guarded(functions.llama_model_default_params);
    if (!of_context || !of_model || !has_expected_defaults(*of_context) || !has_expected_defaults(*of_model)) {
        fail_without_libllama(
            join(origin, " is another build of llama.cpp ", KVSEQ_LLAMA_VERSION,
                 ": its llama_context_params or llama_model_params differ from those that kvseq was built for"));
    }
}

} // namespace kvseq
