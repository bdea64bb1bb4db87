// Matrix products on a device must give the CPU's bits, even if the device is faulty.
#include "kernels/device.h"

#include "fixtures/native/synthetic.h"

#include <algorithm>
#include <atomic>
#include <numeric>

namespace kvseq::test {
namespace {

enum class DeviceFault : uint8_t { none, declines_products, rounds_sums, one_wrong_sum };

float through_f16(float value) {
    uint16_t f16 = 0;
    kernels::f32_to_f16(&value, &f16, 1);
    kernels::f16_to_f32(&f16, &value, 1);
    return value;
}

// A device that rounds its inputs to f16, as Metal does.
class FakeDevice : public kernels::Device {
  public:
    explicit FakeDevice(DeviceFault fault) : fault_(fault) {}

    int n_products() const { return n_products_; }
    bool is_usable() const override { return is_usable_; }
    void disable(const std::string &) override { is_usable_ = false; }

    bool multiply(const std::vector<uint16_t> &f16_weights, const std::vector<float> &in, size_t depth,
                  std::vector<float> &out) override {
        const int product_number = ++n_products_;
        if (fault_ == DeviceFault::declines_products) {
            return false;
        }
        std::vector<float> weights(f16_weights.size());
        kernels::f16_to_f32(f16_weights.data(), weights.data(), weights.size());
        std::vector<float> rounded(in.size());
        std::transform(in.begin(), in.end(), rounded.begin(), through_f16);

        const size_t n_outputs = weights.size() / depth;
        for (size_t i = 0; i < out.size(); ++i) {
            const float *row = &rounded[i / n_outputs * depth];
            out[i] = std::inner_product(row, row + depth, &weights[i % n_outputs * depth], 0.0F);
        }
        if (fault_ == DeviceFault::rounds_sums) {
            std::transform(out.begin(), out.end(), out.begin(), through_f16);
        }
        if (fault_ == DeviceFault::one_wrong_sum && product_number == 5) {
            out.back() += 1;
        }
        return true;
    }

  private:
    DeviceFault fault_;
    std::atomic<int> n_products_{0};
    std::atomic<bool> is_usable_{true};
};

codec::EncodeParams on_device(codec::EncodeParams params, kernels::Device &device) {
    const auto profile = std::make_shared<codec::Profile>(*params.profile);
    for (codec::StageModel &stage : profile->stages) {
        stage.device = &device;
    }
    params.profile = profile;
    return params;
}

TEST(a_device_changes_no_bit_whatever_it_gets_wrong) {
    constexpr uint32_t kTokens = 1300; // more than one batch of kernels::kDeviceRows
    const Synthetic source(kTokens, {/*n_layers=*/2, /*n_heads=*/2});
    Pool pool(2);
    const auto encode_all = [&](const codec::EncodeParams &params) {
        return codec::encode(source.built.kv, source.tokens(), /*earlier=*/{}, 0, kTokens, params, pool);
    };
    const codec::EncodeParams cpu_params = source.encode_params(Level::high, /*calibrated=*/true);
    const std::vector<codec::EncodedChunk> cpu_chunks = encode_all(cpu_params);
    const Bytes cpu_state = source.decode(views_of(cpu_chunks), cpu_params).bytes.view().copy();

    for (const DeviceFault fault :
         {DeviceFault::none, DeviceFault::declines_products, DeviceFault::rounds_sums, DeviceFault::one_wrong_sum}) {
        FakeDevice device(fault);
        const codec::EncodeParams device_params = on_device(cpu_params, device);
        CHECK(source.decode(views_of(cpu_chunks), device_params).bytes.view().copy() == cpu_state);
        const std::vector<codec::EncodedChunk> chunks = encode_all(device_params);
        for (size_t i = 0; i < cpu_chunks.size(); ++i) {
            CHECK(chunks.at(i).payload == cpu_chunks[i].payload);
        }

        const bool gives_wrong_sums = fault == DeviceFault::rounds_sums || fault == DeviceFault::one_wrong_sum;
        CHECK(device.n_products() > 0);
        CHECK(device.is_usable() == !gives_wrong_sums);
    }
}

} // namespace
} // namespace kvseq::test
