#include "kernels/device.h"

#include "base/cpu.h"

#include <algorithm>
#include <optional>

namespace kvseq::kernels {
namespace {

// Beyond this, an f32 does not hold every integer.
constexpr float kMaxExactSum = 0x1p24F;

bool should_use(const Device *device, size_t rows, size_t depth) {
    return device && rows >= kMinDeviceRows && depth > 0 && device->is_usable();
}

// Truncates to an integer, modulo 2^32.
uint32_t to_modular(float value) { return static_cast<uint32_t>(static_cast<int32_t>(value)); }

// Gives a scattered number, by Fibonacci hashing. It is odd, so that no error in one sum can vanish modulo 2^32.
uint32_t check_coefficient(size_t output) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    return static_cast<uint32_t>(((output + 1) * (output + 1) * kGoldenRatio) >> 32) | 1;
}

// Freivalds' check, modulo 2^32: a fixed combination of each row's sums must equal the row times the same combination
// of the weights. That takes a small fraction of the product's work.
bool passes_freivalds_check(const std::vector<float> &weights, const std::vector<float> &in, size_t depth,
                            const std::vector<float> &sums) {
    const size_t n_outputs = weights.size() / depth;
    const size_t n_rows = in.size() / depth;
    std::vector<uint32_t> coefficients(n_outputs);
    std::vector<uint32_t> combined_weights(depth);
    for (size_t n = 0; n < n_outputs; ++n) {
        coefficients[n] = check_coefficient(n);
        for (size_t k = 0; k < depth; ++k) {
            combined_weights[k] += coefficients[n] * to_modular(weights[n * depth + k]);
        }
    }

    for (size_t r = 0; r < n_rows; ++r) {
        uint32_t found = 0;
        for (size_t n = 0; n < n_outputs; ++n) {
            found += coefficients[n] * to_modular(sums[r * n_outputs + n]);
        }
        uint32_t expected = 0;
        for (size_t k = 0; k < depth; ++k) {
            expected += combined_weights[k] * to_modular(in[r * depth + k]);
        }
        if (found != expected) {
            return false;
        }
    }
    return true;
}

// Gives each output's first `depth` weights as a row of floats.
template <class Weights> std::vector<float> unpack_weights(const Weights &weights, size_t depth) {
    std::vector<float> rows(weights.outputs * depth);
    for (size_t n = 0; n < weights.outputs; ++n) {
        for (size_t k = 0; k < depth; ++k) {
            rows[n * depth + k] = weights.packed[Weights::place(weights.inputs, n, k)];
        }
    }
    return rows;
}

// Gives the device's sums, which are exact once truncated, or nothing if it could not make such sums.
std::optional<std::vector<float>> checked_sums(Device &device, const std::vector<float> &weights,
                                               const std::vector<float> &in, size_t depth) {
    std::vector<uint16_t> f16_weights(weights.size());
    f32_to_f16(weights.data(), f16_weights.data(), f16_weights.size());
    std::vector<float> sums((in.size() / depth) * (weights.size() / depth));
    if (!device.multiply(f16_weights, in, depth, sums)) {
        return std::nullopt;
    }

    bool is_exact = false;
    if (largest_magnitude(sums.data(), sums.size()) <= kMaxExactSum) {
        vectorized([&] { is_exact = passes_freivalds_check(weights, in, depth, sums); });
    }
    if (!is_exact) {
        device.disable("its sums are not exact");
        return std::nullopt;
    }
    return sums;
}

// An f16 cannot hold a 16-bit input, so each is split into 256 * high + low, with both within 128. Row r becomes row 2r
// of high bytes and row 2r + 1 of low bytes.
std::vector<float> split_into_bytes(Rows<const int16_t> in, size_t n_rows, size_t depth) {
    std::vector<float> bytes(2 * n_rows * depth);
    for (size_t r = 0; r < n_rows; ++r) {
        for (size_t k = 0; k < depth; ++k) {
            const int high = (in[r][k] + 128) >> 8;
            const int low = in[r][k] - 256 * high;
            bytes[2 * r * depth + k] = static_cast<float>(high);
            bytes[(2 * r + 1) * depth + k] = static_cast<float>(low);
        }
    }
    return bytes;
}

} // namespace

bool multiply_on_device(const Product &product) {
    const WeightsI8 &weights = product.weights;
    if (!should_use(weights.device, product.rows, product.depth)) {
        return false;
    }
    const std::vector<float> bytes = split_into_bytes(product.in, product.rows, product.depth);
    const auto sums = checked_sums(*weights.device, unpack_weights(weights, product.depth), bytes, product.depth);
    if (!sums) {
        return false;
    }

    for (size_t r = 0; r < product.rows; ++r) {
        const float *high_sums = sums->data() + 2 * r * weights.outputs;
        const float *low_sums = high_sums + weights.outputs;
        for (size_t n = 0; n < weights.outputs; ++n) {
            const int64_t sum = 256 * static_cast<int64_t>(high_sums[n]) + static_cast<int64_t>(low_sums[n]);
            const float scale = product.scales ? product.scales[n] : 1;
            const float before = product.accumulate ? product.out[r][n] : 0.0F;
            product.out[r][n] = before + static_cast<float>(sum) * (product.units[r] * scale);
        }
    }
    return true;
}

bool multiply_on_device(const ProductI7 &product) {
    const WeightsI7 &weights = product.weights;
    const size_t depth = weights.inputs;
    if (!should_use(weights.device, product.rows, depth)) {
        return false;
    }
    std::vector<float> values(product.rows * depth);
    for (size_t r = 0; r < product.rows; ++r) {
        std::transform(product.in[r], product.in[r] + depth, &values[r * depth], value_of_i7);
    }
    const auto sums = checked_sums(*weights.device, unpack_weights(weights, depth), values, depth);
    if (!sums) {
        return false;
    }

    for (size_t r = 0; r < product.rows; ++r) {
        const float *row_sums = sums->data() + r * weights.outputs;
        for (size_t n = 0; n < weights.outputs; ++n) {
            const auto sum = static_cast<int32_t>(row_sums[n]);
            const float before = product.accumulate ? product.out[r][n] : 0.0F;
            product.out[r][n] = before + static_cast<float>(sum) * (product.units[r] * product.scales[n]);
        }
    }
    return true;
}

} // namespace kvseq::kernels
