// kvseq.h: a cache on a context. This is where a Session is joined to an engine.
#include "api/boundary.h"
#include "calibrate/automatic/automatic.h"
#include "engine/callback_engine.h"
#include "engine/gguf_vocabulary.h"
#include "llama/context.h"
#include "llama/context_engine.h"
#include "llama/device.h"
#include "llama/tokenizer.h"
#include "model/ggml_types.h"
#include "session/session.h"

using namespace kvseq;
using namespace kvseq::api;

struct kvseq_cache : Session {
    using Session::Session;
};

namespace {

// This probes the context, which empties its first sequence.
HostContext open_host_context(const Settings &settings, llama_context *context, const llama_context_params &params,
                              bool reads_target) {
    HostContext host;
    host.cache = settings.cache;
    host.model = settings.model;
    host.model.context = from_llama_params(params);
    host.facts = ModelFacts::read(host.model);
    host.reads_target = reads_target;

    const std::shared_ptr<ContextEngine> engine = ContextEngine::open(context, host.facts, reads_target);
    host.engine = engine;
    host.evaluator = engine;
    host.model.context.n_ctx = engine->sizes().n_ctx; // `params` has that of all sequences together, or 0
    return host;
}

std::optional<RequestOptions> options_of(const kvseq_options *request) {
    return request ? std::optional(RequestOptions(request->model, request->cache)) : std::nullopt;
}

} // namespace

kvseq_status kvseq_attach(const kvseq_options *options, llama_context *context, const llama_context_params *params,
                          kvseq_cache **cache) {
    return guarded([&] {
        required(context);
        required(params);
        required(cache);
        const Settings &settings = *required(options);
        Session::require_usable(settings.cache);
        auto resources = std::make_shared<CacheResources>(settings.store, settings.cache, settings.compute.n_threads,
                                                          GgmlDevice::open(settings.compute));
        HostContext target = open_host_context(settings, context, *params, /*reads_target=*/false);
        auto tokenizer = std::make_shared<const LlamaTokenizer>(libllama().llama_get_model(context));
        *cache =
            new kvseq_cache(std::move(resources), std::move(target), std::move(tokenizer), calibrate::calibrate_if_due);
    });
}

kvseq_status kvseq_attach_engine(const kvseq_options *options, const kvseq_engine *engine, void *user,
                                 kvseq_cache **cache) {
    return guarded([&] {
        required(cache);
        required(required(engine)->evaluate);
        required(engine->length);
        required(engine->truncate);
        required(engine->read);
        required(engine->write);
        const Settings &settings = *required(options);
        Session::require_usable(settings.cache);
        auto resources = std::make_shared<CacheResources>(settings.store, settings.cache, settings.compute.n_threads);
        HostContext target;
        target.cache = settings.cache;
        target.model = settings.model;
        target.facts = ModelFacts::read(target.model);
        auto vocabulary = std::make_shared<const GgufVocabulary>(target.model.path);
        const size_t n_ctx = settings.model.context.n_ctx;
        target.engine = std::make_shared<CallbackEngine>(*engine, user, target.facts, vocabulary->size(),
                                                         n_ctx != 0 ? n_ctx : target.facts.trained_context);
        if (const std::optional<state::Layout> &attention = target.engine->format().attention) {
            set_cache_types(target.model.context, attention->shape);
        }
        *cache = new kvseq_cache(std::move(resources), std::move(target), std::move(vocabulary),
                                 calibrate::calibrate_if_due);
    });
}

kvseq_status kvseq_attach_draft(kvseq_cache *cache, const kvseq_options *options, llama_context *context,
                                const llama_context_params *params, int reads_target) {
    return guarded([&] {
        required(options);
        required(params);
        required(cache)->require_draft_allowed(libllama().llama_n_seq_max(required(context)));
        require_gguf(options->model.path, "draft model");
        cache->attach_draft(open_host_context(*options, context, *params, reads_target != 0));
    });
}

int kvseq_can_rewind(const kvseq_cache *cache) { return cache && cache->can_rewind() ? 1 : 0; }

int kvseq_has_window(const kvseq_cache *cache) { return cache && cache->has_window() ? 1 : 0; }

kvseq_status kvseq_set_projector(kvseq_cache *cache, const char *path, const char *settings) {
    return guarded([&] { required(cache)->set_projector(required(path), required(settings)); });
}

kvseq_status kvseq_add_medium(kvseq_cache *cache, int32_t sequence, const kvseq_medium *medium, int32_t *tokens) {
    return guarded([&] {
        required(tokens);
        const Tokens named = required(cache)->add_medium(sequence, *required(medium));
        std::copy(named.begin(), named.end(), tokens);
    });
}

kvseq_status kvseq_retokenize(kvseq_cache *cache, int32_t sequence, const kvseq_options *request, const int32_t *tokens,
                              size_t n_tokens, kvseq_buffer **result) {
    return return_bytes(result, [&] {
        return View(required(cache)->retokenize(sequence, copy_tokens(tokens, n_tokens), options_of(request))).copy();
    });
}

kvseq_status kvseq_note_exact(kvseq_cache *cache, int32_t sequence, size_t n_exact) {
    return guarded([&] { required(cache)->note_exact(sequence, n_exact); });
}

kvseq_status kvseq_begin(kvseq_cache *cache, int32_t sequence, const kvseq_options *request, const int32_t *tokens,
                         size_t n_tokens, size_t n_held) {
    return guarded(
        [&] { required(cache)->begin(sequence, Prompt{copy_tokens(tokens, n_tokens)}, n_held, options_of(request)); });
}

kvseq_status kvseq_advance(kvseq_cache *cache, int32_t sequence, size_t n_held, double seconds, kvseq_step *step) {
    return guarded([&] {
        required(step);
        *step = required(cache)->advance(sequence, n_held, seconds);
    });
}

kvseq_status kvseq_save_progress(kvseq_cache *cache, int32_t sequence, size_t n_held) {
    return guarded([&] { required(cache)->save_progress(sequence, n_held); });
}

kvseq_status kvseq_end(kvseq_cache *cache, int32_t sequence, kvseq_buffer **record) {
    return return_report(record, [&] { return required(cache)->end(sequence); });
}

kvseq_status kvseq_log_request(kvseq_cache *cache, const char *record, size_t size, kvseq_buffer **report) {
    return return_report(report, [&] {
        const std::string text = borrow_bytes(record, size).text();
        return required(cache)->log_request(Json::parse(text, /*cb=*/nullptr, /*allow_exceptions=*/false));
    });
}

kvseq_status kvseq_save(kvseq_cache *cache, int32_t sequence, const int32_t *tokens, size_t n_tokens) {
    return guarded([&] { required(cache)->save(sequence, Prompt{copy_tokens(tokens, n_tokens)}); });
}

size_t kvseq_draft(kvseq_cache *cache, int32_t sequence, const int32_t *tokens, size_t n_tokens, int32_t *draft_tokens,
                   size_t max_tokens) {
    size_t n_written = 0;
    guarded([&] {
        const Tokens drafted = required(cache)->draft(sequence, copy_tokens(tokens, n_tokens), max_tokens);
        std::copy(drafted.begin(), drafted.end(), required(draft_tokens));
        n_written = drafted.size();
    });
    return n_written;
}

uint64_t kvseq_store_size(const kvseq_cache *cache) {
    uint64_t size = 0;
    if (cache) {
        guarded([&] { size = cache->store_size(); });
    }
    return size;
}

void kvseq_note_prefill(kvseq_cache *cache, size_t n_tokens, double seconds) {
    if (cache) {
        cache->note_prefill(n_tokens, seconds);
    }
}

void kvseq_set_idle(kvseq_cache *cache, int is_idle) {
    if (cache) {
        guarded([&] { cache->set_idle(is_idle != 0); });
    }
}

int kvseq_is_saving(const kvseq_cache *cache) { return cache && cache->is_saving() ? 1 : 0; }

kvseq_status kvseq_flush(kvseq_cache *cache, double seconds) {
    return guarded([&] { required(cache)->flush(seconds); });
}

kvseq_status kvseq_confirm(kvseq_cache *cache, const int32_t *tokens, size_t n_tokens, int pin) {
    return guarded([&] { required(cache)->confirm(Prompt{copy_tokens(tokens, n_tokens)}, pin != 0); });
}

void kvseq_detach(kvseq_cache *cache) { delete cache; }
