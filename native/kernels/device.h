// The codec's matrix products on a GPU, with the same bits as on the CPU.
//
// Operands go as integers of magnitude at most 128, which f16 holds exactly, and an f32 holds their sums. So a device
// that rounds its inputs to f16, as Metal does, loses nothing. Every result is checked all the same.
#pragma once

#include "kernels/gemm_i7.h"

namespace kvseq::kernels {

// A call to a device has a fixed cost, so callers gather this many rows for each product.
constexpr size_t kDeviceRows = 1024;
// A product with fewer rows than this stays on the CPU.
constexpr size_t kMinDeviceRows = 128;

// Something that multiplies float matrices. Any thread may call its methods.
class Device {
  public:
    virtual ~Device() = default;

    virtual bool is_usable() const = 0;
    // Sets out[r][n] to the sum over k < depth of in[r][k] * f16_weights[n][k]. All three are row-major, and `out`
    // already has its size. Returns false if the device cannot do this product.
    virtual bool multiply(const std::vector<uint16_t> &f16_weights, const std::vector<float> &in, size_t depth,
                          std::vector<float> &out) = 0;
    // Makes the device unusable from now on.
    virtual void disable(const std::string &why) = 0;
};

// These do what multiply() does, on the weights' device. They return false, having written nothing, if the CPU must do
// the product.
bool multiply_on_device(const Product &product);
bool multiply_on_device(const ProductI7 &product);

} // namespace kvseq::kernels
