// kvseq.h: checks arguments, and turns exceptions into statuses.
#include "admin/manage.h"
#include "base/log.h"
#include "calibrate/calibrate.h"
#include "calibrate/measure.h"
#include "session/session.h"
#include "statefile/statefile.h"

#include <variant>

using namespace kvseq;

struct kvseq_buffer {
    std::variant<Bytes, Buffer<uint8_t>> content;

    View view() const {
        const auto *small = std::get_if<Bytes>(&content);
        return small ? View(*small) : std::get_if<Buffer<uint8_t>>(&content)->view();
    }
};

struct kvseq_cache : Session {
    using Session::Session;
};

namespace {

thread_local std::array<char, 1024> last_error;

kvseq_status failed(kvseq_status status, const char *message) noexcept {
    try {
        std::snprintf(last_error.data(), last_error.size(), "%s", printable(message).c_str());
    } catch (...) {
        std::snprintf(last_error.data(), last_error.size(), "out of memory");
    }
    return status;
}

template <class Body> kvseq_status guarded(const Body &body) noexcept {
    try {
        body();
        return KVSEQ_OK;
    } catch (const Error &error) {
        return failed(error.status(), error.what());
    } catch (const std::bad_alloc &) {
        return failed(KVSEQ_ERR_MEMORY, "out of memory");
    } catch (const std::filesystem::filesystem_error &error) {
        return failed(KVSEQ_ERR_IO, error.what());
    } catch (const std::exception &error) {
        return failed(KVSEQ_ERR_INTERNAL, error.what());
    } catch (...) {
        return failed(KVSEQ_ERR_INTERNAL, "an unknown exception");
    }
}

template <class T> T *required(T *pointer) {
    if (!pointer) {
        fail(KVSEQ_ERR_ARGUMENT, "a required argument is NULL");
    }
    return pointer;
}

View view_of(const void *data, size_t size) { return {size ? required(data) : data, size}; }
Tokens tokens_of(const int32_t *tokens, size_t count) {
    return count ? Tokens(required(tokens), tokens + count) : Tokens();
}

class CallbackRemote : public store::Remote {
  public:
    CallbackRemote(kvseq_transfer_fn transfer, void *user) : transfer_(transfer), user_(user) {}

    std::optional<Bytes> get(const std::string &name, double seconds) const override { return call(name, {}, seconds); }
    void put(const std::string &name, Bytes content, double seconds) const override { call(name, content, seconds); }
    bool calls_host() const override { return true; }

  private:
    std::optional<Bytes> call(const std::string &name, View content, double seconds) const {
        kvseq_buffer *given = nullptr;
        const kvseq_status status = transfer_(name.c_str(), content.data, content.size, seconds, &given, user_);
        const std::unique_ptr<kvseq_buffer> result(given);
        if (status != KVSEQ_OK) {
            fail(KVSEQ_ERR_IO, result ? result->view().text() : "a transfer failed");
        }
        return result ? std::optional(result->view().copy()) : std::nullopt;
    }

    kvseq_transfer_fn transfer_;
    void *user_;
};

// Runs `make` and hands its bytes, or its report, to the caller.
template <class Make> kvseq_status deliver(kvseq_buffer **out, const Make &make) {
    return guarded([&] {
        required(out);
        if constexpr (std::is_same_v<decltype(make()), Json>) {
            *out = new kvseq_buffer{View(dump(make())).copy()};
        } else {
            *out = new kvseq_buffer{make()};
        }
    });
}

} // namespace

const char *kvseq_last_error(void) { return last_error.data(); }
const char *kvseq_version(void) { return KVSEQ_VERSION; }
void kvseq_set_log(kvseq_log_fn handler, void *user) { set_log_handler(handler, user); }

kvseq_status kvseq_use_llama(const char *library_path) {
    return guarded([&] { use_llama(required(library_path)); });
}

kvseq_status kvseq_buffer_new(const void *data, size_t size, kvseq_buffer **buffer) {
    return deliver(buffer, [&] { return view_of(data, size).copy(); });
}

const void *kvseq_buffer_data(const kvseq_buffer *buffer) { return buffer ? buffer->view().data : nullptr; }
size_t kvseq_buffer_size(const kvseq_buffer *buffer) { return buffer ? buffer->view().size : 0; }
void kvseq_buffer_free(kvseq_buffer *buffer) { delete buffer; }

kvseq_options *kvseq_options_new(void) { return new (std::nothrow) kvseq_options(); }
void kvseq_options_free(kvseq_options *options) { delete options; }

kvseq_status kvseq_options_set(kvseq_options *options, const char *name, const char *value) {
    return guarded([&] { required(options)->set(required(name), required(value)); });
}

kvseq_status kvseq_options_set_shared(kvseq_options *options, kvseq_transfer_fn transfer, void *user) {
    return guarded(
        [&] { required(options)->shared = std::make_shared<const CallbackRemote>(required(transfer), user); });
}

kvseq_status kvseq_compress(const kvseq_options *options, const void *state, size_t size, kvseq_buffer **packed) {
    return deliver(packed, [&] { return compress(*required(options), view_of(state, size)); });
}

kvseq_status kvseq_decompress(const kvseq_options *options, const void *packed, size_t size, kvseq_buffer **state) {
    return deliver(state, [&] { return decompress(*required(options), view_of(packed, size)); });
}

kvseq_status kvseq_inspect(const void *packed, size_t size, kvseq_buffer **report) {
    return deliver(report, [&] { return inspect(view_of(packed, size)); });
}

kvseq_status kvseq_attach(const kvseq_options *options, llama_context *context, const llama_context_params *params,
                          kvseq_cache **cache) {
    return guarded([&] {
        required(cache);
        *cache = new kvseq_cache(*required(options), required(context), *required(params));
    });
}

kvseq_status kvseq_attach_draft(kvseq_cache *cache, const kvseq_options *options, llama_context *context,
                                const llama_context_params *params, int reads_target) {
    return guarded([&] {
        required(cache)->attach_draft(*required(options), required(context), *required(params), reads_target != 0);
    });
}

int kvseq_can_rewind(const kvseq_cache *cache) { return cache && cache->can_rewind(); }

kvseq_status kvseq_begin(kvseq_cache *cache, int32_t sequence, const kvseq_options *request, const int32_t *tokens,
                         size_t n_tokens, size_t n_held) {
    return guarded([&] { required(cache)->begin(sequence, request, tokens_of(tokens, n_tokens), n_held); });
}

kvseq_status kvseq_advance(kvseq_cache *cache, int32_t sequence, size_t n_held, double seconds, kvseq_step *step) {
    return guarded([&] {
        required(step);
        *step = required(cache)->advance(sequence, n_held, seconds);
    });
}

size_t kvseq_draft(kvseq_cache *cache, int32_t sequence, const int32_t *tokens, size_t n_tokens, int32_t *draft,
                   size_t most) {
    size_t count = 0;
    guarded([&] {
        const Tokens guessed = required(cache)->draft(sequence, tokens_of(tokens, n_tokens), most);
        const size_t n_written = std::min(guessed.size(), most);
        std::copy_n(guessed.begin(), n_written, required(draft));
        count = n_written;
    });
    return count;
}

uint64_t kvseq_store_size(const kvseq_cache *cache) {
    uint64_t size = 0;
    guarded([&] { size = cache ? cache->store_size() : 0; });
    return size;
}

kvseq_status kvseq_save(kvseq_cache *cache, int32_t sequence, const int32_t *tokens, size_t n_tokens) {
    return guarded([&] { required(cache)->save(sequence, tokens_of(tokens, n_tokens)); });
}

void kvseq_note_prefill(kvseq_cache *cache, size_t n_tokens, double seconds) {
    if (cache) {
        cache->note_prefill(n_tokens, seconds);
    }
}

kvseq_status kvseq_flush(kvseq_cache *cache, double seconds) {
    return guarded([&] { required(cache)->flush(seconds); });
}

kvseq_status kvseq_confirm(kvseq_cache *cache, const int32_t *tokens, size_t n_tokens, int pin) {
    return guarded([&] { required(cache)->confirm(tokens_of(tokens, n_tokens), pin != 0); });
}

void kvseq_detach(kvseq_cache *cache) { delete cache; }

kvseq_status kvseq_manage(const kvseq_options *options, const char *action, const char *id, const char *prompt,
                          size_t prompt_size, kvseq_buffer **report) {
    return deliver(report, [&] {
        return manage(*required(options), required(action), id ? std::optional<std::string>(id) : std::nullopt,
                      prompt ? std::optional(std::string(prompt, prompt_size)) : std::nullopt);
    });
}

kvseq_status kvseq_calibrate(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                             kvseq_buffer **report) {
    return deliver(report, [&] { return calibrate::calibrate(*required(options), {progress, user}); });
}

kvseq_status kvseq_measure(const kvseq_options *options, kvseq_progress_fn progress, void *user,
                           kvseq_buffer **report) {
    return deliver(report, [&] { return calibrate::measure(*required(options), {progress, user}); });
}
