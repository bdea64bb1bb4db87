#include "llama/model.h"

#include "base/threads.h"
#include "model/gguf_file.h"
#include "model/identity.h"

namespace kvseq {
namespace {

using ModelPointer = Owned<llama_model, &LlamaApi::llama_model_free>;

llama_model_kv_override to_llama_override(const MetadataOverride &item) {
    llama_model_kv_override result{};
    const auto *text = std::get_if<std::string>(&item.value);
    if (item.key.size() >= sizeof result.key || (text && text->size() >= sizeof result.val_str)) {
        fail(KVSEQ_ERR_ARGUMENT, "an override's key and value may have ", sizeof result.key - 1, " bytes each");
    }
    result.tag = static_cast<llama_model_kv_override_type>(item.value.index());
    item.key.copy(result.key, item.key.size());
    if (text) {
        std::memcpy(result.val_str, text->c_str(), text->size() + 1);
    } else if (const auto *integer = std::get_if<int64_t>(&item.value)) {
        result.val_i64 = *integer;
    } else if (const auto *real = std::get_if<double>(&item.value)) {
        result.val_f64 = *real;
    } else {
        result.val_bool = std::get<bool>(item.value);
    }
    return result;
}

ModelPointer load_model(const ModelOptions &options, const ComputeOptions &compute, bool vocab_only) {
    require_gguf(options.path);
    const LlamaApi &llama = libllama();
    llama.llama_backend_init();
    std::vector<llama_model_kv_override> overrides;
    for (const MetadataOverride &item : options.metadata) {
        overrides.push_back(to_llama_override(item));
    }
    overrides.emplace_back(); // an empty key ends the list

    llama_model_params params = llama.llama_model_default_params();
    params.vocab_only = vocab_only;
    params.n_gpu_layers = compute.n_gpu_layers.value_or(params.n_gpu_layers);
    params.kv_overrides = overrides.data();
    take_logged_error(); // forgets any earlier one
    ModelPointer model(llama.llama_model_load_from_file(options.path.c_str(), params));
    if (!model) {
        fail(KVSEQ_ERR_MODEL, "cannot load the model ", options.path.string(), take_logged_error());
    }
    return model;
}

std::vector<llama_adapter_lora *> load_loras(llama_model *model, const std::vector<Adapter> &adapters) {
    std::vector<llama_adapter_lora *> loras;
    for (const Adapter &adapter : adapters) {
        llama_adapter_lora *lora = libllama().llama_adapter_lora_init(model, adapter.path.c_str());
        if (!lora) {
            fail(KVSEQ_ERR_MODEL, "cannot load the LoRA ", adapter.path.string(), take_logged_error());
        }
        loras.push_back(lora);
    }
    return loras;
}

// `sum` has a row of `n_embd` values for each layer from 1 on.
void add_control_vector(const Adapter &adapter, size_t n_embd, std::vector<float> &sum) {
    const GgufFile file(adapter.path, KVSEQ_ERR_MODEL);
    bool has_any_layer = false;
    for (size_t row = 0; row < sum.size() / n_embd; ++row) {
        const std::optional<GgufFile::Tensor> tensor = file.tensor(join("direction.", row + 1));
        if (!tensor || tensor->columns * tensor->rows != n_embd) {
            continue;
        }
        const std::vector<float> direction = file.read_floats(*tensor);
        for (size_t i = 0; i < n_embd; ++i) {
            sum[row * n_embd + i] += adapter.scale * direction[i];
        }
        has_any_layer = true;
    }
    if (!has_any_layer) {
        fail(KVSEQ_ERR_MODEL, adapter.path.string(), " is not a control vector for this model");
    }
}

std::vector<float> load_control_vectors(const llama_model *model, const std::vector<Adapter> &adapters) {
    if (adapters.empty()) {
        return {};
    }
    const size_t n_embd = libllama().llama_model_n_embd(model);
    std::vector<float> sum(n_embd * libllama().llama_model_n_layer(model));
    for (const Adapter &adapter : adapters) {
        add_control_vector(adapter, n_embd, sum);
    }
    return sum;
}

} // namespace

LlamaModel::LlamaModel(const ModelOptions &options, const ComputeOptions &compute)
    : options_(options), compute_(compute), model_(load_model(options, compute, /*vocab_only=*/false)),
      tokenizer_(get()), loras_(load_loras(get(), options.loras)),
      control_vector_(load_control_vectors(get(), options.control_vectors)) {}

const ModelFacts &LlamaModel::facts() const {
    if (!facts_) {
        facts_ = ModelFacts::read(options_);
    }
    return *facts_;
}

std::string LlamaModel::back_end() const {
    const LlamaApi &llama = libllama();
    std::string gpus;
    std::string cpu;
    for (size_t i = 0; i < llama.ggml_backend_dev_count(); ++i) {
        ggml_backend_dev_t device = llama.ggml_backend_dev_get(i);
        const auto type = llama.ggml_backend_dev_type(device);
        const std::string name =
            join(llama.ggml_backend_dev_name(device), " (", llama.ggml_backend_dev_description(device), ")");
        if (type == GGML_BACKEND_DEVICE_TYPE_CPU) {
            cpu = name;
        } else if (type != GGML_BACKEND_DEVICE_TYPE_ACCEL && compute_.n_gpu_layers != 0) {
            gpus += gpus.empty() ? name : ", " + name;
        }
    }
    return gpus.empty() ? cpu : gpus;
}

llama_context_params LlamaModel::context_params(uint32_t n_ctx) const {
    llama_context_params params = to_llama_params(options_.context);
    params.n_ctx = n_ctx;
    params.n_batch = LlamaContext::kBatch;
    params.n_ubatch = LlamaContext::kBatch;
    params.n_threads = compute_.n_threads > 0 ? compute_.n_threads : default_threads();
    params.n_threads_batch = params.n_threads;
    if (compute_.flash_attention.has_value()) {
        params.flash_attn_type =
            *compute_.flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    }
    return params;
}

llama_context_params LlamaModel::params_for_identity(uint32_t n_ctx) const {
    const uint32_t of_identity = options_.context.n_ctx != 0 ? options_.context.n_ctx : trained_context();
    const uint32_t max_short = max_short_rope_context(options_, facts());
    const bool uses_long_factors = of_identity > max_short;
    return context_params(uses_long_factors ? std::max(n_ctx, max_short + 1) : n_ctx);
}

void LlamaModel::apply_adapters(llama_context *context) const {
    const LlamaApi &llama = libllama();
    std::vector<llama_adapter_lora *> loras = loras_;
    std::vector<float> scales;
    for (const Adapter &lora : options_.loras) {
        scales.push_back(lora.scale);
    }
    int32_t status = llama.llama_set_adapters_lora(context, loras.data(), loras.size(), scales.data());
    if (status == 0 && !control_vector_.empty()) {
        const std::pair all_layers(1, llama.llama_model_n_layer(get()));
        const auto [first, last] = options_.control_vector_layers.value_or(all_layers);
        status = llama.llama_set_adapter_cvec(context, control_vector_.data(), control_vector_.size(),
                                              llama.llama_model_n_embd(get()), first, last);
    }
    if (status != 0) {
        fail(KVSEQ_ERR_MODEL, "llama.cpp refuses the adapters", take_logged_error());
    }
}

std::shared_ptr<const Tokenizer> load_tokenizer(const ModelOptions &options) {
    struct LoadedVocabulary {
        ModelPointer model;
        LlamaTokenizer tokenizer;

        explicit LoadedVocabulary(const ModelOptions &of_model)
            : model(load_model(of_model, {}, /*vocab_only=*/true)), tokenizer(model.get()) {}
    };
    const auto loaded = std::make_shared<const LoadedVocabulary>(options);
    return {loaded, &loaded->tokenizer}; // shares ownership of the model
}

void require_same_vocabulary(const LlamaModel &target, const LlamaModel &draft_model) {
    const std::string sample = "Two models agree on 1,234 tokens; or do they, naïvely?\n";
    if (draft_model.tokenizer().tokenize(sample) != target.tokenizer().tokenize(sample)) {
        fail(KVSEQ_ERR_MODEL, draft_model.options().path.string(), " has another vocabulary, so it cannot draft for ",
             target.options().path.string());
    }
}

LlamaContext::LlamaContext(const LlamaModel &model, const llama_context_params &params)
    : params_(params), context_(libllama().llama_init_from_model(model.get(), params)) {
    if (!context_) {
        fail(KVSEQ_ERR_LLAMA, "llama.cpp cannot make a context of ", params.n_ctx, " tokens", take_logged_error());
    }
    model.apply_adapters(get());
}

void LlamaContext::evaluate(const Tokens &tokens, size_t first, size_t last, size_t logits_from) const {
    Batch batch(get());
    for (size_t position = first; position < last; ++position) {
        batch.add(/*sequence=*/0, tokens[position], static_cast<int32_t>(position), position >= logits_from);
    }
    batch.evaluate();
}

void LlamaContext::clear() const { libllama().llama_memory_clear(libllama().llama_get_memory(get()), /*data=*/false); }

} // namespace kvseq
