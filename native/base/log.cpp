#include "base/log.h"

#include "base/utf8.h"

#include <cstdio>
#include <mutex>

namespace kvseq {
namespace {

struct LogHandler {
    kvseq_log_fn function = nullptr;
    void *user = nullptr;
};

std::mutex handler_mutex;
LogHandler installed_handler;

LogHandler current_handler() {
    const std::scoped_lock lock(handler_mutex);
    return installed_handler;
}

} // namespace

void set_log_handler(kvseq_log_fn handler, void *user) {
    const std::scoped_lock lock(handler_mutex);
    installed_handler = {handler, user};
}

void log_message(kvseq_log_level level, const std::string &message) {
    // The handler is called without the mutex, because it may wait for a lock of its own, such as Python's GIL.
    const LogHandler handler = current_handler();
    const std::string line = printable(message);
    if (handler.function) {
        handler.function(level, line.c_str(), handler.user);
        return;
    }
    const char *label = level == KVSEQ_LOG_WARNING ? "warning: " : "";
    std::fprintf(stderr, "kvseq: %s%s\n", label, line.c_str());
}

} // namespace kvseq
