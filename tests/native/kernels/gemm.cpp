#include "kernels/gemm.h"

#include "base/threads.h"
#include "fixtures/native/check.h"
#include "kernels/gemm_i7.h"

#include <array>
#include <cmath>

namespace kvseq::test {
namespace {

using namespace kernels;

TEST(halves_convert_alike_everywhere) {
    Random random(1);
    std::vector<uint16_t> finite;
    for (uint32_t pattern = 0; pattern < 1 << 16; ++pattern) {
        if ((pattern & 0x7c00) != 0x7c00) {
            finite.push_back(pattern);
        }
    }
    std::vector<float> awkward{65519, 65520, 1e30F, -INFINITY, NAN, 0x1p-25F, 0x3p-25F, 1 + 0x1p-11F};
    while (awkward.size() < 100000) {
        awkward.push_back(noise(random) * std::exp2(uniform(random) * 46 - 28));
    }
    std::vector<uint16_t> first;
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        std::vector<float> floats(finite.size());
        std::vector<uint16_t> back(finite.size()), rounded(awkward.size());
        f16_to_f32(finite.data(), floats.data(), finite.size());
        f32_to_f16(floats.data(), back.data(), back.size());
        CHECK(back == finite && floats[1] == 0x1p-24F && floats[0x3c00] == 1);
        f32_to_f16(awkward.data(), rounded.data(), rounded.size());
        CHECK(std::equal(&rounded[0], &rounded[8],
                         std::array<uint16_t, 8>{0x7bff, 0x7bff, 0x7bff, 0xfbff, 0xfbff, 0, 2, 0x3c00}.begin()));
        CHECK(first.empty() || rounded == first);
        first = rounded;
    }
}

TEST(products_are_exact_even_at_the_limits) {
    Random random(2);
    for (const size_t inputs : {16, 96, 2048}) {
        constexpr size_t kRows = 11, kOutputs = 48;
        std::vector<int8_t> packed(inputs * kOutputs);
        std::vector<float> values(kRows * inputs), units(kRows);
        std::vector<int16_t> fixed(values.size());
        for (size_t i = 0; i < packed.size(); ++i) {
            packed[i] = static_cast<int8_t>(i < 16 * inputs ? -128 : static_cast<int>(random()));
        }
        for (size_t i = 0; i < values.size(); ++i) {
            values[i] = i < inputs ? -5 : noise(random); // the first row and outputs come closest to overflow
        }
        const WeightsI8 weights{packed.data(), inputs, kOutputs};
        const std::vector<int8_t> flipped = weights.transposed();
        for (const Isa isa : all_isas()) {
            use_isa(isa);
            std::vector<float> out(kRows * kOutputs);
            for (size_t r = 0; r < kRows; ++r) {
                units[r] = quantize_row_i16(&values[r * inputs], &fixed[r * inputs], inputs);
            }
            multiply({{fixed.data(), inputs}, units.data(), kRows, inputs, weights, nullptr, {out.data(), kOutputs}});
            for (size_t i = 0; i < out.size(); ++i) {
                const size_t r = i / kOutputs, n = i % kOutputs;
                int64_t sum = 0;
                for (size_t k = 0; k < inputs; ++k) {
                    sum += int64_t{fixed[r * inputs + k]} * weights.at(n, k);
                    CHECK(std::abs(units[r] * static_cast<float>(fixed[r * inputs + k]) - values[r * inputs + k]) <
                          0.51F * units[r]);
                    CHECK(WeightsI8{flipped.data(), kOutputs, inputs}.at(k, n) == weights.at(n, k));
                }
                CHECK(out[i] == static_cast<float>(sum) * units[r]);
            }
        }
    }
}

TEST(coarse_products_are_exact_even_at_the_limits) {
    Random random(3);
    constexpr size_t kRows = 7, kInputs = 1024, kOutputs = 32;
    std::vector<int8_t> packed(kInputs * kOutputs);
    for (size_t i = 0; i < packed.size(); ++i) {
        packed[i] = static_cast<int8_t>(i < 16 * kInputs ? -kMaxI7 : static_cast<int>(random() % 127) - kMaxI7);
    }
    std::vector<float> values(kRows * kInputs, 5), units(kRows), out(kRows * kOutputs);
    std::generate(values.begin() + kInputs, values.end(), [&] { return noise(random); });
    const std::vector<float> scales(kOutputs, 1);
    Bytes coarse(values.size());
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        for (size_t r = 0; r < kRows; ++r) {
            units[r] = quantize_row_i7(&values[r * kInputs], &coarse[r * kInputs], kInputs);
        }
        multiply_i7({coarse.data(), kInputs}, units.data(), kRows, {packed.data(), kInputs, kOutputs}, scales.data(),
                    {out.data(), kOutputs});
        for (size_t i = 0; i < out.size(); ++i) {
            const size_t r = i / kOutputs;
            int sum = 0;
            for (size_t k = 0; k < kInputs; ++k) {
                const int value = value_of_i7(coarse[r * kInputs + k]);
                CHECK(std::abs(units[r] * static_cast<float>(value) - values[r * kInputs + k]) < 0.51F * units[r]);
                sum += value * packed[WeightsI7::place(kInputs, i % kOutputs, k)];
            }
            CHECK(out[i] == static_cast<float>(sum) * units[r]);
        }
    }
}

TEST(a_pool_runs_each_task_once_and_passes_on_failures) {
    Pool pool(4);
    for (size_t count = 0; count < 300; ++count) {
        std::vector<std::atomic<int>> runs(count);
        pool.each(count, [&](size_t i) { ++runs[i]; });
        CHECK(std::all_of(runs.begin(), runs.end(), [](const auto &n) { return n == 1; }));
        CHECK(status_of([&] { pool.each(count + 1, [&](size_t i) { require_sound(i != count / 2, "this task"); }); }) ==
              KVSEQ_ERR_FORMAT);
    }
}

} // namespace
} // namespace kvseq::test
