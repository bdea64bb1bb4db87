// The integer matrix products. In each test the first row of inputs and the first panel of weights are constant and as
// large as they can be, so that their sums come closest to overflow. The row counts leave a partial tile.
#include "kernels/gemm.h"

#include "fixtures/native/check.h"
#include "kernels/gemm_i7.h"

#include <algorithm>
#include <cmath>

namespace kvseq::test {
namespace {

std::vector<float> rows_after_constant_row(Random &random, size_t n_rows, size_t n_inputs, float constant) {
    std::vector<float> values(n_rows * n_inputs, constant);
    std::generate(values.data() + n_inputs, values.data() + values.size(), [&] { return noise(random); });
    return values;
}

// Gives packed weights from `min` to `max`. Those of the first panel are all `min`.
std::vector<int8_t> weights_after_constant_panel(Random &random, size_t n_inputs, size_t n_outputs, int min, int max) {
    std::vector<int8_t> packed(n_inputs * n_outputs, static_cast<int8_t>(min));
    for (size_t i = kernels::kPanelWidth * n_inputs; i < packed.size(); ++i) {
        packed[i] = static_cast<int8_t>(min + static_cast<int>(random() % (max - min + 1)));
    }
    return packed;
}

bool is_nearest_multiple(int integer, float unit, float value) {
    return std::abs(unit * static_cast<float>(integer) - value) < 0.51F * unit;
}

void check_transpose(const kernels::WeightsI8 &weights) {
    const std::vector<int8_t> packed = kernels::transpose(weights);
    const kernels::WeightsI8 transpose{packed.data(), weights.outputs, weights.inputs};
    for (size_t n = 0; n < weights.outputs; ++n) {
        for (size_t k = 0; k < weights.inputs; ++k) {
            CHECK(transpose.at(k, n) == weights.at(n, k));
        }
    }
}

void check_i16_product(const std::vector<float> &values, const kernels::WeightsI8 &weights) {
    const size_t depth = weights.inputs;
    const size_t n_rows = values.size() / depth;
    std::vector<int16_t> integers(values.size());
    std::vector<float> units(n_rows);
    for (size_t r = 0; r < n_rows; ++r) {
        units[r] = kernels::quantize_row_i16(&values[r * depth], &integers[r * depth], depth);
    }
    for (size_t i = 0; i < values.size(); ++i) {
        CHECK(is_nearest_multiple(integers[i], units[i / depth], values[i]));
    }

    std::vector<float> out(n_rows * weights.outputs);
    kernels::Product product;
    product.in = {integers.data(), depth};
    product.units = units.data();
    product.rows = n_rows;
    product.depth = depth;
    product.weights = weights;
    product.out = {out.data(), weights.outputs};
    kernels::multiply(product);

    for (size_t r = 0; r < n_rows; ++r) {
        for (size_t n = 0; n < weights.outputs; ++n) {
            int64_t sum = 0;
            for (size_t k = 0; k < depth; ++k) {
                sum += int64_t{product.in[r][k]} * weights.at(n, k);
            }
            CHECK(product.out[r][n] == static_cast<float>(sum) * units[r]);
        }
    }
}

void check_i7_product(const std::vector<float> &values, const kernels::WeightsI7 &weights) {
    const size_t depth = weights.inputs;
    const size_t n_rows = values.size() / depth;
    Bytes stored(values.size());
    std::vector<float> units(n_rows);
    for (size_t r = 0; r < n_rows; ++r) {
        units[r] = kernels::quantize_row_i7(&values[r * depth], &stored[r * depth], depth);
    }
    for (size_t i = 0; i < values.size(); ++i) {
        CHECK(is_nearest_multiple(kernels::value_of_i7(stored[i]), units[i / depth], values[i]));
    }

    const std::vector<float> scales(weights.outputs, 1);
    std::vector<float> out(n_rows * weights.outputs);
    kernels::ProductI7 product;
    product.in = {stored.data(), depth};
    product.units = units.data();
    product.rows = n_rows;
    product.weights = weights;
    product.scales = scales.data();
    product.out = {out.data(), weights.outputs};
    kernels::multiply(product);

    for (size_t r = 0; r < n_rows; ++r) {
        for (size_t n = 0; n < weights.outputs; ++n) {
            int sum = 0;
            for (size_t k = 0; k < depth; ++k) {
                const int8_t weight = weights.packed[kernels::WeightsI7::place(depth, n, k)];
                sum += kernels::value_of_i7(stored[r * depth + k]) * weight;
            }
            CHECK(out[r * weights.outputs + n] == static_cast<float>(sum) * units[r]);
        }
    }
}

TEST(products_are_exact_even_at_the_limits) {
    constexpr size_t kRows = 83; // more than a block, and no whole number of tiles
    constexpr size_t kOutputs = 48;
    Random random(2);
    for (const size_t n_inputs : {16, 96, 2048}) {
        const std::vector<int8_t> packed = weights_after_constant_panel(random, n_inputs, kOutputs, INT8_MIN, INT8_MAX);
        const std::vector<float> values = rows_after_constant_row(random, kRows, n_inputs, -5);
        const kernels::WeightsI8 weights{packed.data(), n_inputs, kOutputs};
        check_transpose(weights);
        for (const Isa isa : all_isas()) {
            use_isa(isa);
            check_i16_product(values, weights);
        }
    }
}

TEST(i7_products_are_exact_even_at_the_limits) {
    constexpr size_t kRows = 81;
    constexpr size_t kInputs = 1024;
    constexpr size_t kOutputs = 48;
    Random random(3);
    const std::vector<int8_t> packed =
        weights_after_constant_panel(random, kInputs, kOutputs, -kernels::kMaxI7, kernels::kMaxI7);
    const std::vector<float> values = rows_after_constant_row(random, kRows, kInputs, 5);
    for (const Isa isa : all_isas()) {
        use_isa(isa);
        check_i7_product(values, {packed.data(), kInputs, kOutputs});
    }
}

} // namespace
} // namespace kvseq::test
