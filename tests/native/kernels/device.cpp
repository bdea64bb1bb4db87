#include "kernels/device.h"

#include "fixtures/native/synthetic.h"

#include <numeric>

namespace kvseq::test {
namespace {

using namespace codec;
using namespace kernels;

// Rounds its inputs to halves, as Metal does.
struct FakeDevice : Device {
    enum Flaw : uint8_t { none, unsupported, half_sums, one_wrong_sum } flaw = none;
    std::atomic<int> n_products{0};
    std::atomic<bool> usable{true};

    bool is_usable() const override { return usable; }
    void give_up(const std::string &) override { usable = false; }

    static float halved(float value) {
        uint16_t half = 0;
        f32_to_f16(&value, &half, 1);
        f16_to_f32(&half, &value, 1);
        return value;
    }

    bool multiply(const std::vector<uint16_t> &half_weights, const std::vector<float> &in, size_t depth,
                  std::vector<float> &out) override {
        std::vector<float> weights(half_weights.size()), rounded(in.size());
        f16_to_f32(half_weights.data(), weights.data(), weights.size());
        std::transform(in.begin(), in.end(), rounded.begin(), halved);
        for (size_t i = 0, outputs = weights.size() / depth; i < out.size(); ++i) {
            const float *row = &rounded[i / outputs * depth];
            out[i] = std::inner_product(row, row + depth, &weights[i % outputs * depth], 0.0F);
            out[i] = flaw == half_sums ? halved(out[i]) : out[i];
        }
        out.back() += ++n_products == 5 && flaw == one_wrong_sum ? 1.0F : 0.0F;
        return flaw != unsupported;
    }
};

TEST(a_device_changes_no_bit_whatever_it_gets_wrong) {
    const Synthetic source(1300, false, 2, 2);
    Pool pool(2);
    const EncodeParams plain = source.encode_params(Level::high, true);
    const std::vector<EncodedChunk> expected = encode(source.built.kv, source.tokens(), {}, 0, 1300, plain, pool);
    const Bytes decoded = source.decode(views_of(expected), plain).bytes.view().copy();
    for (const auto flaw :
         {FakeDevice::none, FakeDevice::unsupported, FakeDevice::half_sums, FakeDevice::one_wrong_sum}) {
        FakeDevice device;
        device.flaw = flaw;
        const auto profile = std::make_shared<Profile>(*plain.profile);
        for (StageModel &stage : profile->stages) {
            stage.device = &device;
        }
        EncodeParams encode_params = plain;
        encode_params.profile = profile;
        CHECK(source.decode(views_of(expected), encode_params).bytes.view().copy() == decoded);
        const std::vector<EncodedChunk> chunks =
            encode(source.built.kv, source.tokens(), {}, 0, 1300, encode_params, pool);
        for (size_t i = 0; i < chunks.size(); ++i) {
            CHECK(chunks[i].payload == expected[i].payload);
        }
        CHECK(device.n_products > 0 && device.usable == (flaw <= FakeDevice::unsupported));
    }
}

} // namespace
} // namespace kvseq::test
