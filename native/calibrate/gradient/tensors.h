// ggml's tensors as matrices. A tensor's first dimension runs along a row, and its other three number the rows.
#pragma once

#include "calibrate/algebra/matrix.h"
#include "llama/binding.h"

#include <map>

namespace kvseq::calibrate {

// The inputs of GGML_OP_FLASH_ATTN_EXT. The last three may be absent.
constexpr size_t kAttentionQueries = 0;
constexpr size_t kAttentionKeys = 1;
constexpr size_t kAttentionValues = 2;
constexpr size_t kAttentionMask = 3;
constexpr size_t kAttentionSinks = 4;
constexpr size_t kAttentionCells = 5; // the cell that each column of the mask stands for

// The tensor whose memory a view points into, or else the tensor itself.
inline const ggml_tensor *owner_of(const ggml_tensor *tensor) { return tensor->view_src ? tensor->view_src : tensor; }

// ggml names the copy of a tensor on another back end "BACKEND#NAME#NUMBER". This returns NAME.
std::string original_name(const ggml_tensor *tensor);

Matrix zeros_like(const ggml_tensor *tensor);

// Copies a tensor's values from its back end. Integers become floats. Throws KVSEQ_ERR_MODEL for a quantized tensor.
Matrix read_tensor(const ggml_tensor *tensor);

// The gradients of a graph's tensors.
//
// A view shares its owner's gradient as it shares its memory. So reshaping, permuting and slicing need no derivative.
class Gradients {
  public:
    bool has(const ggml_tensor *tensor) const { return by_owner_.count(owner_of(tensor)) > 0; }
    // `gradient` has the tensor's elements in order, in rows of any length.
    void add(const ggml_tensor *tensor, const Matrix &gradient);
    Matrix get(const ggml_tensor *tensor) const;
    // Frees the gradient of the tensor's owner.
    void forget(const ggml_tensor *tensor) { by_owner_.erase(owner_of(tensor)); }

  private:
    std::map<const ggml_tensor *, std::vector<float>> by_owner_;
};

} // namespace kvseq::calibrate
