// The codec's matrix products on a GPU, with the same bits as on the CPU.
//
// Operands go as integers of at most 128, which half precision holds exactly, and a float holds their sums. So a
// device that rounds its inputs to halves, as Metal does, loses nothing. Every result is checked all the same.
#pragma once

#include "kernels/gemm_i7.h"

namespace kvseq::kernels {

// A call has a fixed cost, so products wait for this many rows, and stay on the CPU with fewer than the least.
constexpr size_t kDeviceRows = 1024, kLeastDeviceRows = 128;

class Device {
  public:
    virtual ~Device() = default;

    virtual bool is_usable() const = 0;
    // out[r][n] = sum over k < depth of in[r][k] * weights[n][k]. Returns false if it cannot. Any thread may call it.
    virtual bool multiply(const std::vector<uint16_t> &half_weights, const std::vector<float> &in, size_t depth,
                          std::vector<float> &out) = 0;
    // From now on it is not usable.
    virtual void give_up(const std::string &why) = 0;
};

// As multiply() and multiply_i7(). They return false, having written nothing, to leave it to the CPU.
bool multiply_on_device(const Product &product);
bool multiply_i7_on_device(Rows<const uint8_t> in, const float *units, size_t rows, const WeightsI7 &weights,
                           const float *scales, Rows<float> out);

} // namespace kvseq::kernels
