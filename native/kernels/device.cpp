#include "kernels/device.h"

#include "base/cpu.h"

namespace kvseq::kernels {
namespace {

bool is_for_device(const Device *device, size_t rows, size_t depth) {
    return device && rows >= kLeastDeviceRows && depth > 0 && device->is_usable();
}

// Freivalds' check: a fixed mix of each row's sums must equal the row times the same mix of the weights.
bool is_exact(const std::vector<float> &weights, const std::vector<float> &in, size_t depth,
              const std::vector<float> &sums) {
    const auto wrapped = [](float value) { return static_cast<uint32_t>(static_cast<int32_t>(value)); };
    const size_t outputs = weights.size() / depth;
    bool exact = largest_magnitude(sums.data(), sums.size()) <= 0x1p24F;
    vectorized([&] {
        std::vector<uint32_t> shares(outputs), mixed(depth);
        for (size_t n = 0; n < outputs; ++n) {
            shares[n] = static_cast<uint32_t>((n + 1) * (n + 1) * 0x9e3779b97f4a7c15 >> 32) | 1;
            for (size_t k = 0; k < depth; ++k) {
                mixed[k] += shares[n] * wrapped(weights[n * depth + k]);
            }
        }
        for (size_t r = 0; exact && r < in.size() / depth; ++r) {
            uint32_t balance = 0;
            for (size_t n = 0; n < outputs; ++n) {
                balance += shares[n] * wrapped(sums[r * outputs + n]);
            }
            for (size_t k = 0; k < depth; ++k) {
                balance -= mixed[k] * wrapped(in[r * depth + k]);
            }
            exact = balance == 0;
        }
    });
    return exact;
}

// Whole numbers, once truncated; none if the device failed.
template <class Packed> std::vector<float> sums_of(const Packed &packed, const std::vector<float> &in, size_t depth) {
    std::vector<float> weights(packed.outputs * depth), sums(in.size() / depth * packed.outputs);
    for (size_t n = 0; n < packed.outputs; ++n) {
        for (size_t k = 0; k < depth; ++k) {
            weights[n * depth + k] = packed.packed[Packed::place(packed.inputs, n, k)];
        }
    }
    std::vector<uint16_t> halves(weights.size());
    f32_to_f16(weights.data(), halves.data(), halves.size());
    if (!packed.device->multiply(halves, in, depth, sums)) {
        return {};
    }
    if (!is_exact(weights, in, depth, sums)) {
        packed.device->give_up("its sums are not exact");
        return {};
    }
    return sums;
}

} // namespace

bool multiply_on_device(const Product &p) {
    if (!is_for_device(p.weights.device, p.rows, p.depth)) {
        return false;
    }
    std::vector<float> bytes(2 * p.rows * p.depth); // each row's high bytes, and then its low ones
    for (size_t r = 0; r < p.rows; ++r) {
        for (size_t k = 0; k < p.depth; ++k) {
            const int high = (p.in[r][k] + 128) >> 8;
            bytes[2 * r * p.depth + k] = static_cast<float>(high);
            bytes[(2 * r + 1) * p.depth + k] = static_cast<float>(p.in[r][k] - 256 * high);
        }
    }
    const std::vector<float> sums = sums_of(p.weights, bytes, p.depth);
    for (size_t r = 0; !sums.empty() && r < p.rows; ++r) {
        const float *high = &sums[2 * r * p.weights.outputs], *low = high + p.weights.outputs;
        for (size_t n = 0; n < p.weights.outputs; ++n) {
            const int64_t sum = 256 * static_cast<int64_t>(high[n]) + static_cast<int64_t>(low[n]);
            p.out[r][n] = (p.accumulate ? p.out[r][n] : 0.0F) +
                          static_cast<float>(sum) * (p.units[r] * (p.scales ? p.scales[n] : 1));
        }
    }
    return !sums.empty();
}

bool multiply_i7_on_device(Rows<const uint8_t> in, const float *units, size_t rows, const WeightsI7 &weights,
                           const float *scales, Rows<float> out) {
    if (!is_for_device(weights.device, rows, weights.inputs)) {
        return false;
    }
    std::vector<float> values(rows * weights.inputs);
    for (size_t r = 0; r < rows; ++r) {
        std::transform(in[r], in[r] + weights.inputs, &values[r * weights.inputs], value_of_i7);
    }
    const std::vector<float> sums = sums_of(weights, values, weights.inputs);
    for (size_t r = 0; !sums.empty() && r < rows; ++r) {
        for (size_t n = 0; n < weights.outputs; ++n) {
            const auto sum = static_cast<int32_t>(sums[r * weights.outputs + n]);
            out[r][n] = static_cast<float>(sum) * (units[r] * scales[n]);
        }
    }
    return !sums.empty();
}

} // namespace kvseq::kernels
