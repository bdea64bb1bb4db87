// Failures travel as one exception type, which the C API turns into a status and a message.
#pragma once

#include "kvseq.h"

#include <sstream>
#include <stdexcept>
#include <string>

namespace kvseq {

class Error : public std::runtime_error {
  public:
    Error(kvseq_status status, const std::string &message) : std::runtime_error(message), status_(status) {}
    kvseq_status status() const { return status_; }

  private:
    kvseq_status status_;
};

template <class... Parts> std::string join(const Parts &...parts) {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    (out << ... << parts);
    return out.str();
}

template <class... Parts> [[noreturn]] void fail(kvseq_status status, const Parts &...parts) {
    throw Error(status, join(parts...));
}

// For decoders: bytes that no encoder writes.
inline void require_sound(bool condition, const char *what) {
    if (!condition) {
        fail(KVSEQ_ERR_FORMAT, "damaged data: ", what);
    }
}

} // namespace kvseq
