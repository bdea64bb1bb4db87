// Helpers for calling kvseq.h, through which the command uses the cache as any other host would.
#pragma once

#include "base/bytes.h"
#include "base/error.h"
#include "base/json.h"
#include "kvseq.h"

namespace kvseq::cli {

// Throws the last error of kvseq.h, unless `status` is KVSEQ_OK.
inline void check(kvseq_status status) {
    if (status != KVSEQ_OK) {
        throw Error(status, kvseq_last_error());
    }
}

// Owns the buffer in which a function of kvseq.h returns its report.
class ReportBuffer {
  public:
    ReportBuffer() = default;
    ~ReportBuffer() { kvseq_buffer_free(buffer_); }
    ReportBuffer(const ReportBuffer &) = delete;
    ReportBuffer &operator=(const ReportBuffer &) = delete;

    // Returns the output parameter to pass to that function.
    kvseq_buffer **out() { return &buffer_; }

    Json parse() const {
        const View bytes(kvseq_buffer_data(buffer_), kvseq_buffer_size(buffer_));
        return Json::parse(bytes.text());
    }

    Tokens tokens() const {
        const auto *first = static_cast<const int32_t *>(kvseq_buffer_data(buffer_));
        const size_t n_tokens = kvseq_buffer_size(buffer_) / sizeof(int32_t);
        return {first, first + n_tokens};
    }

  private:
    kvseq_buffer *buffer_ = nullptr;
};

} // namespace kvseq::cli
