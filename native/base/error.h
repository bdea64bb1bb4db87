// Failures travel as one exception type, which the C API turns into a status and a message.
#pragma once

#include "kvseq.h"

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

namespace kvseq {

// Why something that was stored cannot be used. Only what is damaged may be removed.
enum class Fault : uint8_t {
    missing,     // there is no such file
    unreadable,  // the system refused or failed, which says nothing of the bytes
    unsupported, // a newer kvseq wrote it
    damaged,     // the bytes were read, and no kvseq writes such bytes
};

class Error : public std::runtime_error {
  public:
    Error(kvseq_status status, const std::string &message, Fault fault)
        : std::runtime_error(message), status_(status), fault_(fault) {}
    Error(kvseq_status status, const std::string &message)
        : Error(status, message, status == KVSEQ_ERR_FORMAT ? Fault::damaged : Fault::unreadable) {}

    kvseq_status status() const { return status_; }
    Fault fault() const { return fault_; }
    // Whether the bytes are gone for good, so that nothing is lost by writing others in their place.
    bool is_loss() const { return fault_ == Fault::missing || fault_ == Fault::damaged; }

  private:
    kvseq_status status_;
    Fault fault_;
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

// For decoders: a version, or a number for a kind or method, that a newer kvseq may have defined.
inline void require_supported(const char *what, uint64_t number, uint64_t newest) {
    if (number > newest) {
        throw Error(KVSEQ_ERR_FORMAT, join(what, " ", number, " needs a newer version of kvseq"), Fault::unsupported);
    }
}

// For decoders: bytes that no encoder writes.
inline void require_sound(bool condition, const char *what) {
    if (!condition) {
        fail(KVSEQ_ERR_FORMAT, "damaged data: ", what);
    }
}

} // namespace kvseq
