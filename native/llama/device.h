// Runs the codec's matrix products on one of ggml's back ends, such as Metal.
#pragma once

#include "kernels/device.h"
#include "llama/binding.h"
#include "options/settings.h"

#include <atomic>
#include <mutex>

namespace kvseq {

class GgmlDevice final : public kernels::Device {
  public:
    // The device that KVSEQ_DEVICE names, or else the first GPU if the options put layers on one. Otherwise null, and
    // then this has not needed libllama.
    static std::shared_ptr<GgmlDevice> open(const ComputeOptions &options);
    explicit GgmlDevice(ggml_backend_dev_t device) : device_(device) {}

    std::string name() const { return libllama().ggml_backend_dev_name(device_); }
    // Whether it has given results, and no reason to doubt them.
    bool is_in_use() const { return has_multiplied_ && is_usable_; }

    bool is_usable() const override { return is_usable_; }
    bool multiply(const std::vector<uint16_t> &half_weights, const std::vector<float> &in, size_t depth,
                  std::vector<float> &out) override;
    void disable(const std::string &why) override;

  private:
    ggml_backend_dev_t device_;
    std::atomic<bool> is_usable_{true};
    std::atomic<bool> has_multiplied_{false};
    std::mutex mutex_;
    // Both are made on first use. The allocator keeps its buffer between products.
    Owned<ggml_backend, &LlamaApi::ggml_backend_free> back_end_;
    Owned<ggml_gallocr, &LlamaApi::ggml_gallocr_free> allocator_;
};

} // namespace kvseq
