#include "base/log.h"

#include <cstdio>
#include <mutex>

namespace kvseq {
namespace {

std::mutex handler_mutex;
kvseq_log_fn handler_function = nullptr;
void *handler_user = nullptr;

// Returns the length of the UTF-8 sequence at `at`, or 0 if it is invalid.
size_t next_code_point(const std::string &text, size_t at, uint32_t &code) {
    static constexpr uint32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const auto lead = static_cast<uint8_t>(text[at]);
    if (lead < 0x80) {
        code = lead;
        return 1;
    }
    const size_t length = 2 + (lead >= 0xe0) + (lead >= 0xf0);
    if (lead < 0xc0 || lead > 0xf4 || at + length > text.size()) {
        return 0;
    }
    code = lead & (0x7fU >> length);
    for (size_t i = 1; i < length; ++i) {
        const auto byte = static_cast<uint8_t>(text[at + i]);
        if ((byte & 0xc0) != 0x80) {
            return 0;
        }
        code = code << 6 | (byte & 0x3f);
    }
    const bool surrogate = code >= 0xd800 && code < 0xe000;
    return code < kSmallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

bool steers_terminal(uint32_t code) {
    const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return control || reorders;
}

} // namespace

void set_log_handler(kvseq_log_fn handler, void *user) {
    const std::scoped_lock lock(handler_mutex);
    handler_function = handler;
    handler_user = user;
}

void log_message(kvseq_log_level level, const std::string &message) {
    std::unique_lock lock(handler_mutex);
    const kvseq_log_fn handler = handler_function;
    void *user = handler_user;
    lock.unlock(); // a handler may wait for a lock of its own, such as Python's
    const std::string line = printable(message);
    if (handler) {
        handler(level, line.c_str(), user);
    } else {
        std::fprintf(stderr, "kvseq: %s%s\n", level == KVSEQ_LOG_WARNING ? "warning: " : "", line.c_str());
    }
}

std::string printable(const std::string &text) {
    std::string out;
    for (size_t at = 0; at < text.size();) {
        uint32_t code = 0;
        const size_t length = next_code_point(text, at, code);
        char escape[12];
        if (length == 0) {
            std::snprintf(escape, sizeof escape, "\\x%02x", static_cast<uint8_t>(text[at]));
            out += escape;
        } else if (code == '\n' || code == '\r' || code == '\t') {
            out += {'\\', code == '\n' ? 'n' : code == '\r' ? 'r' : 't'};
        } else if (steers_terminal(code)) {
            std::snprintf(escape, sizeof escape, "\\u%04x", code);
            out += escape;
        } else {
            out.append(text, at, length);
        }
        at += length ? length : 1;
    }
    return out;
}

size_t valid_utf8_prefix(const std::string &text) {
    size_t at = 0;
    uint32_t code = 0;
    while (at < text.size()) {
        const size_t length = next_code_point(text, at, code);
        if (length == 0) {
            break;
        }
        at += length;
    }
    return at;
}

} // namespace kvseq
