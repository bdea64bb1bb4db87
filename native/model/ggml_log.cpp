#include "model/ggml_log.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace kvseq {
namespace {

std::mutex logged_error_mutex;
std::string logged_error;

} // namespace

void keep_logged_error(ggml_log_level level, const char *text, void * /*user*/) {
    const std::scoped_lock lock(logged_error_mutex);
    if (level == GGML_LOG_LEVEL_ERROR && logged_error.empty()) {
        logged_error = text;
    }
}

std::string take_logged_error() {
    const std::scoped_lock lock(logged_error_mutex);
    std::string line = std::exchange(logged_error, {});
    line.erase(std::min(line.find('\n'), line.size()));
    if (line.empty()) {
        return "";
    }
    const size_t after_function_name = line.find(": ");
    if (after_function_name == std::string::npos) {
        return ": " + line;
    }
    return line.substr(after_function_name);
}

} // namespace kvseq
