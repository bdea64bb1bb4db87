#include "llama/model.h"

#include "base/log.h"
#include "base/threads.h"
#include "model/gguf_file.h"
#include "model/identity.h"

namespace kvseq {
namespace {

// It ends with an empty key, as llama.cpp wants it.
std::vector<llama_model_kv_override> overrides_of(const Settings &settings) {
    std::vector<llama_model_kv_override> all(settings.metadata.size() + 1);
    for (size_t i = 0; i < settings.metadata.size(); ++i) {
        const auto &[key, value] = settings.metadata[i];
        const auto *text = std::get_if<std::string>(&value);
        if (key.size() >= sizeof all[i].key || (text && text->size() >= sizeof all[i].val_str)) {
            fail(KVSEQ_ERR_ARGUMENT, "an override's key and value may have ", sizeof all[i].key - 1, " bytes each");
        }
        all[i].tag = static_cast<llama_model_kv_override_type>(value.index());
        key.copy(all[i].key, key.size());
        if (text) {
            std::memcpy(all[i].val_str, text->c_str(), text->size() + 1);
        } else if (const auto *whole = std::get_if<int64_t>(&value)) {
            all[i].val_i64 = *whole;
        } else if (const auto *real = std::get_if<double>(&value)) {
            all[i].val_f64 = *real;
        } else {
            all[i].val_bool = std::get<bool>(value);
        }
    }
    return all;
}

constexpr size_t kCutSlack = 256; // tokens; cutting a text changes only its last few

} // namespace

std::string piece_of(const llama_vocab *vocabulary, int32_t token, bool markup) {
    if (token < 0 || token >= libllama().llama_vocab_n_tokens(vocabulary)) {
        return {};
    }
    std::string text(-libllama().llama_token_to_piece(vocabulary, token, nullptr, 0, 0, markup), '\0');
    libllama().llama_token_to_piece(vocabulary, token, text.data(), static_cast<int32_t>(text.size()), 0, markup);
    return text;
}

size_t longest_stored_prompt(const Settings &settings, const ModelFacts &facts) {
    return std::max({settings.n_ctx, facts.trained_context, uint32_t{1} << 18});
}

void require_room(size_t n_tokens, size_t limit, const char *advice) {
    if (n_tokens > limit) { // far past the limit, tokenize_start() may have counted only some
        fail(KVSEQ_ERR_ARGUMENT,
             "the prompt is longer than the context: ", n_tokens > limit + kCutSlack ? "at least " : "", n_tokens,
             " tokens against ", limit, advice);
    }
}

LlamaModel::LlamaModel(const Settings &settings, bool vocabulary_only) : settings_(settings) {
    require_gguf(settings.model);
    libllama().llama_backend_init();
    llama_model_params params = libllama().llama_model_default_params();
    params.vocab_only = vocabulary_only;
    params.n_gpu_layers = settings.n_gpu_layers.value_or(params.n_gpu_layers);
    const std::vector<llama_model_kv_override> overrides = overrides_of(settings);
    params.kv_overrides = overrides.data();
    llama_complaint();
    model_.reset(libllama().llama_model_load_from_file(settings.model.c_str(), params));
    if (!model_) {
        fail(KVSEQ_ERR_MODEL, "cannot load the model ", settings.model.string(), llama_complaint());
    }
    if (!vocabulary_only) {
        load_adapters();
    }
}

void LlamaModel::load_adapters() {
    for (const Adapter &lora : settings_.loras) {
        loras_.push_back(libllama().llama_adapter_lora_init(get(), lora.path.c_str()));
        if (!loras_.back()) {
            fail(KVSEQ_ERR_MODEL, "cannot load the LoRA ", lora.path.string(), llama_complaint());
        }
    }
    const size_t width = libllama().llama_model_n_embd(get()), n_layers = libllama().llama_model_n_layer(get());
    for (const Adapter &vector : settings_.control_vectors) {
        const GgufFile file(vector.path, KVSEQ_ERR_MODEL);
        control_vector_.resize(width * n_layers);
        bool any = false;
        for (size_t layer = 1; layer <= n_layers; ++layer) {
            const auto tensor = file.tensor(join("direction.", layer));
            if (tensor && tensor->columns * tensor->rows == width) {
                const std::vector<float> direction = file.read_floats(*tensor);
                for (size_t i = 0; i < width; ++i) {
                    control_vector_[(layer - 1) * width + i] += vector.scale * direction[i];
                }
                any = true;
            }
        }
        if (!any) {
            fail(KVSEQ_ERR_MODEL, vector.path.string(), " is not a control vector for this model");
        }
    }
}

std::string LlamaModel::back_end() const {
    std::string gpus, cpu;
    for (size_t i = 0; i < libllama().ggml_backend_dev_count(); ++i) {
        ggml_backend_dev_t device = libllama().ggml_backend_dev_get(i);
        const std::string name =
            join(libllama().ggml_backend_dev_name(device), " (", libllama().ggml_backend_dev_description(device), ")");
        const auto type = libllama().ggml_backend_dev_type(device);
        if (type == GGML_BACKEND_DEVICE_TYPE_CPU) {
            cpu = name;
        } else if (type != GGML_BACKEND_DEVICE_TYPE_ACCEL && settings_.n_gpu_layers != 0) {
            gpus += (gpus.empty() ? "" : ", ") + name;
        }
    }
    return gpus.empty() ? cpu : gpus;
}

Tokens LlamaModel::tokenize(const std::string &text, bool whole, bool markup) const {
    if (const size_t valid = valid_utf8_prefix(text); valid < text.size() || text.size() > INT32_MAX / 2) {
        fail(KVSEQ_ERR_FORMAT,
             valid < text.size() ? join("the text is not valid UTF-8 at byte ", valid) : "the text is too long");
    }
    const auto fill = [&](Tokens &tokens) {
        return libllama().llama_tokenize(vocabulary(), text.data(), static_cast<int32_t>(text.size()), tokens.data(),
                                         static_cast<int32_t>(tokens.size()), whole, markup);
    };
    Tokens tokens(text.size() + 4);
    int32_t count = fill(tokens);
    if (count < 0) {
        tokens.resize(-count);
        count = fill(tokens);
    }
    tokens.resize(count);
    return tokens;
}

Tokens LlamaModel::tokenize_start(const std::string &text, size_t count) const {
    constexpr size_t kBytesForToken = 8; // more than most text has
    for (size_t size = (count + kCutSlack) * kBytesForToken; size < text.size(); size *= 2) {
        size_t cut = size;
        while (cut > size - 3 && (text[cut] & 0xc0) == 0x80) { // not within a character
            --cut;
        }
        if (Tokens tokens = tokenize(text.substr(0, cut)); tokens.size() > count + kCutSlack) {
            return tokens;
        }
    }
    return tokenize(text);
}

Tokens LlamaModel::tokenize_prompt(const std::string &text, size_t limit, const char *advice) const {
    Tokens tokens = tokenize_start(text, limit);
    require_room(tokens.size(), limit, advice);
    return tokens;
}

std::string LlamaModel::text(const Tokens &tokens, size_t first, size_t last) const {
    std::string all;
    for (size_t i = first; i < std::min(last, tokens.size()); ++i) {
        all += piece(tokens[i], true);
    }
    return all;
}

llama_context_params LlamaModel::context_params(uint32_t n_ctx) const {
    llama_context_params params = params_of(settings_);
    params.n_ctx = n_ctx;
    params.n_batch = params.n_ubatch = LlamaContext::kBatch;
    params.n_threads = params.n_threads_batch = settings_.n_threads > 0 ? settings_.n_threads : default_threads();
    if (settings_.flash_attention) {
        params.flash_attn_type =
            *settings_.flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    return params;
}

llama_context_params LlamaModel::params_for_identity(uint32_t n_ctx) const {
    const uint32_t longest_short = longest_short_context(settings_, facts());
    const bool is_long = (settings_.n_ctx ? settings_.n_ctx : trained_context()) > longest_short;
    return context_params(is_long ? std::max(n_ctx, longest_short + 1) : n_ctx);
}

void require_draft_for(const LlamaModel &target, const LlamaModel &draft) {
    const std::string sample = "Two models agree on 1,234 tokens; or do they, naïvely?\n";
    if (draft.tokenize(sample) != target.tokenize(sample)) {
        fail(KVSEQ_ERR_MODEL, draft.settings().model.string(), " has another vocabulary, so it cannot draft for ",
             target.settings().model.string());
    }
}

LlamaContext::LlamaContext(const LlamaModel &model, const llama_context_params &params)
    : params_(params), context_(libllama().llama_init_from_model(model.get(), params)) {
    if (!context_) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp cannot make a context of ", params.n_ctx, " tokens", llama_complaint());
    }
    std::vector<llama_adapter_lora *> loras = model.loras_;
    std::vector<float> scales;
    scales.reserve(loras.size());
    for (const Adapter &lora : model.settings_.loras) {
        scales.push_back(lora.scale);
    }
    const std::vector<float> &steering = model.control_vector_;
    const auto [first, last] =
        model.settings_.control_vector_layers.value_or(std::pair(1, libllama().llama_model_n_layer(model.get())));
    if (libllama().llama_set_adapters_lora(get(), loras.data(), loras.size(), scales.data()) != 0 ||
        (!steering.empty() &&
         libllama().llama_set_adapter_cvec(get(), steering.data(), steering.size(),
                                           libllama().llama_model_n_embd(model.get()), first, last) != 0)) {
        fail(KVSEQ_ERR_MODEL, "llama.cpp refuses the adapters", llama_complaint());
    }
}

void LlamaContext::evaluate(const Tokens &tokens, size_t first, size_t last, size_t logits_from) const {
    Batch batch(get());
    for (size_t i = first; i < last; ++i) {
        batch.add(0, tokens[i], static_cast<int32_t>(i), i >= logits_from);
    }
    batch.evaluate();
}

void LlamaContext::clear() const { libllama().llama_memory_clear(libllama().llama_get_memory(get()), false); }

} // namespace kvseq
