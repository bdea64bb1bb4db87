// One exchange with the shared store, under one deadline. Every method throws KVSEQ_ERR_IO once that has passed.
#pragma once

#include "base/threads.h"
#include "options/settings.h"

namespace kvseq {

class Transfer {
  public:
    // The default deadlines: of a prompt that waits, and of `push` and `pull`.
    static constexpr double kLookupSeconds = 10, kCommandSeconds = 3600;
    // Objects on their way at once, which hides a round trip's time and bounds memory.
    static constexpr size_t kWidth = 8;

    // Throws KVSEQ_ERR_ARGUMENT if the settings name no shared store. `*stop` ends it early.
    Transfer(const Settings &settings, double default_seconds, const std::atomic<bool> *stop = nullptr);

    std::optional<Bytes> get(const std::string &name);
    // An object that differs is replaced, which mends a damaged one.
    void put_if_new(const std::string &name, Bytes content);
    static void each(size_t count, const std::function<void(size_t)> &task);

    uint64_t bytes_sent() const { return sent_; }
    uint64_t bytes_received() const { return received_; }

  private:
    double seconds_left() const;

    std::shared_ptr<const store::Remote> remote_;
    double seconds_;
    const std::atomic<bool> *stop_;
    Stopwatch clock_;
    std::atomic<uint64_t> sent_{0}, received_{0};
};

} // namespace kvseq
