// Failures travel as one exception type, which the C API turns into a status and a message.
#pragma once

#include "kvseq.h"

#include <cstdint>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

namespace kvseq {

// Says why something that was stored cannot be used. Only what is damaged may be removed.
enum class Fault : uint8_t {
    missing,     // There is no such file.
    unreadable,  // The system refused or failed to read it, so its bytes may be intact.
    unsupported, // A newer version of kvseq wrote it.
    damaged,     // The bytes were read, and no version of kvseq writes such bytes.
};

class Error : public std::runtime_error {
  public:
    Error(kvseq_status status, const std::string &message, Fault fault)
        : std::runtime_error(message), status_(status), fault_(fault) {}

    // Without a stated fault, a format error means damage. Any other status says nothing about stored bytes.
    Error(kvseq_status status, const std::string &message)
        : Error(status, message, status == KVSEQ_ERR_FORMAT ? Fault::damaged : Fault::unreadable) {}

    kvseq_status status() const { return status_; }
    Fault fault() const { return fault_; }

    // Returns whether the stored bytes are gone for good, so that nothing is lost by writing others in their place.
    bool is_loss() const { return fault_ == Fault::missing || fault_ == Fault::damaged; }

  private:
    kvseq_status status_;
    Fault fault_;
};

// Concatenates anything that a stream can print. The host's locale does not affect how numbers are written.
template <class... Parts> std::string join(const Parts &...parts) {
    std::ostringstream out;
    out.imbue(std::locale::classic());
    (out << ... << parts);
    return out.str();
}

// Throws an Error whose message is join(parts...).
template <class... Parts> [[noreturn]] void fail(kvseq_status status, const Parts &...parts) {
    throw Error(status, join(parts...));
}

// Throws Fault::unsupported if `number` exceeds `newest`. Decoders call this on a version, or on the number of a kind
// or method, which a newer kvseq may have defined.
inline void require_supported(const char *what, uint64_t number, uint64_t newest) {
    if (number > newest) {
        throw Error(KVSEQ_ERR_FORMAT, join(what, " ", number, " needs a newer version of kvseq"), Fault::unsupported);
    }
}

// Throws Fault::damaged unless `condition` holds. Decoders call this on whatever every encoder's output satisfies.
// `problem` says what is wrong with the data if it does not.
inline void require_valid(bool condition, const char *problem) {
    if (!condition) {
        fail(KVSEQ_ERR_FORMAT, "damaged data: ", problem);
    }
}

} // namespace kvseq
