// kvseq.h: errors, the log, and buffers.
#include "api/boundary.h"

#include "base/log.h"
#include "base/utf8.h"

#include <array>
#include <filesystem>

namespace kvseq::api {
namespace {

thread_local std::array<char, 1024> last_error;

kvseq_status set_last_error(kvseq_status status, const char *message) noexcept {
    try {
        std::snprintf(last_error.data(), last_error.size(), "%s", printable(message).c_str());
    } catch (...) {
        std::snprintf(last_error.data(), last_error.size(), "out of memory");
    }
    return status;
}

} // namespace

kvseq_status status_of_current_exception() noexcept {
    try {
        throw;
    } catch (const Error &error) {
        return set_last_error(error.status(), error.what());
    } catch (const std::bad_alloc &) {
        return set_last_error(KVSEQ_ERR_MEMORY, "out of memory");
    } catch (const std::filesystem::filesystem_error &error) {
        return set_last_error(KVSEQ_ERR_IO, error.what());
    } catch (const std::exception &error) {
        return set_last_error(KVSEQ_ERR_INTERNAL, error.what());
    } catch (...) {
        return set_last_error(KVSEQ_ERR_INTERNAL, "an unknown exception");
    }
}

View borrow_bytes(const void *data, size_t size) {
    if (size > 0) {
        required(data);
    }
    return {data, size};
}

Tokens copy_tokens(const int32_t *tokens, size_t n_tokens) {
    if (n_tokens == 0) {
        return {};
    }
    required(tokens);
    return {tokens, tokens + n_tokens};
}

} // namespace kvseq::api

kvseq::View kvseq_buffer::view() const {
    if (const auto *bytes = std::get_if<kvseq::Bytes>(&content)) {
        return *bytes;
    }
    return std::get_if<kvseq::Buffer<uint8_t>>(&content)->view();
}

const char *kvseq_last_error(void) { return kvseq::api::last_error.data(); }

const char *kvseq_version(void) { return KVSEQ_VERSION; }

void kvseq_set_log(kvseq_log_fn handler, void *user) { kvseq::set_log_handler(handler, user); }

kvseq_status kvseq_buffer_new(const void *data, size_t size, kvseq_buffer **buffer) {
    return kvseq::api::return_bytes(buffer, [&] { return kvseq::api::borrow_bytes(data, size).copy(); });
}

const void *kvseq_buffer_data(const kvseq_buffer *buffer) { return buffer ? buffer->view().data : nullptr; }

size_t kvseq_buffer_size(const kvseq_buffer *buffer) { return buffer ? buffer->view().size : 0; }

void kvseq_buffer_free(kvseq_buffer *buffer) { delete buffer; }
