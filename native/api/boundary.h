// What every function of kvseq.h does at the C boundary: checks its arguments, and turns exceptions into statuses.
#pragma once

#include "base/buffer.h"
#include "base/json.h"

#include <variant>

struct kvseq_buffer {
    std::variant<kvseq::Bytes, kvseq::Buffer<uint8_t>> content;

    kvseq::View view() const;
};

namespace kvseq::api {

// Call this in a catch block. It keeps the exception's message for kvseq_last_error(), and returns its status.
kvseq_status status_of_current_exception() noexcept;

template <class Body> kvseq_status guarded(const Body &body) noexcept {
    try {
        body();
        return KVSEQ_OK;
    } catch (...) {
        return status_of_current_exception();
    }
}

template <class T> T *required(T *pointer) {
    if (!pointer) {
        fail(KVSEQ_ERR_ARGUMENT, "a required argument is NULL");
    }
    return pointer;
}

// For these two, the pointer may be null if the size is 0.
View borrow_bytes(const void *data, size_t size);
Tokens copy_tokens(const int32_t *tokens, size_t n_tokens);

// Hands the caller a new buffer with the bytes that `make` returns.
template <class Make> kvseq_status return_bytes(kvseq_buffer **out, const Make &make) {
    return guarded([&] {
        required(out);
        *out = new kvseq_buffer{make()};
    });
}

// The same for a report, as JSON text.
template <class Make> kvseq_status return_report(kvseq_buffer **out, const Make &make) {
    return return_bytes(out, [&] { return View(dump(make())).copy(); });
}

} // namespace kvseq::api
