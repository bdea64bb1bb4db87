// One function for each command, and what they share.
#pragma once

#include "base/json.h"
#include "cli/arguments.h"

namespace kvseq::cli {

int run(const Arguments &arguments);
int warm(const Arguments &arguments);
int chat(const Arguments &arguments);
int compress(const Arguments &arguments);
int decompress(const Arguments &arguments);
int inspect(const Arguments &arguments);
int calibrate(const Arguments &arguments);
int measure(const Arguments &arguments);
int cache(const Arguments &arguments);

constexpr int kInterrupted = 130;

// Throws the failure of a call to kvseq.h.
void check(kvseq_status status);

// Receives a result from kvseq.h.
class Result {
  public:
    Result() = default;
    ~Result() { kvseq_buffer_free(buffer_); }
    Result(const Result &) = delete;
    Result &operator=(const Result &) = delete;

    kvseq_buffer **out() { return &buffer_; }
    View view() const { return {kvseq_buffer_data(buffer_), kvseq_buffer_size(buffer_)}; }
    Json report() const { return Json::parse(view().text()); }

  private:
    kvseq_buffer *buffer_ = nullptr;
};

// From here on, the first SIGINT or SIGTERM only sets a flag, so that work can be kept. A second one kills.
void catch_interrupts();
// The signal that came, or 0.
int interrupted();

} // namespace kvseq::cli
