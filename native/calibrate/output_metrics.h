// Reads from a model's weights how far a change in a value moves its layer's output.
#pragma once

#include "calibrate/matrix.h"
#include "codec/common/geometry.h"
#include "model/gguf_file.h"

namespace kvseq::calibrate {

// Opens all the files of a model, which may be split. Throws KVSEQ_ERR_MODEL.
std::vector<GgufFile> open_model_files(const Path &model);

// Returns transpose(W) * W for each query head, where W is the part of the layer's output projection that reads the
// head. If the model has no projection of the expected name and shape, each matrix is the identity.
std::vector<Matrix> read_output_metrics(const std::vector<GgufFile> &files, size_t model_layer, size_t n_query_heads,
                                        const codec::Heads &heads, Pool &pool);

} // namespace kvseq::calibrate
