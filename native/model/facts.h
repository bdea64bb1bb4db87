// What kvseq knows of a model without loading it.
#pragma once

#include "options/settings.h"
#include "state/kv.h"

namespace kvseq {

// The files of a model: several if it is split.
std::vector<Path> model_files(const Path &first);

// Throws KVSEQ_ERR_MODEL unless they can be read, and begin as GGUF does. `what` names them in the error.
void require_gguf(const Path &first, const char *what = "model");

// Stores the record that spares hashing a file again.
void store_digest(const store::Store &store, const store::Record &memo);
using DigestKeeper = std::function<void(const store::Record &)>;

// A digest of a GGUF's content, which is remembered by inode, size and change time: by `keep`, if that is given.
Digest gguf_digest(const store::Store &store, const Path &path, const char *what = "model",
                   const DigestKeeper &keep = {});

struct ModelFacts {
    std::string name, architecture;
    uint32_t n_layers = 0, n_heads = 0, n_kv_heads = 0, head_k = 0, head_v = 0;
    // A transformer known to keep one cache of the shape above, so that any other state is an error.
    bool plain = false;
    bool has_values = true; // MLA keeps keys alone
    // Radians per position of each rotated pair of K's channels. They steer prediction only: wrong ones
    // cost bytes, never fidelity.
    std::vector<float> frequencies;
    uint32_t window_head_k = 0; // these two are of the layers with a sliding window
    std::vector<float> window_frequencies;
    // What llama.cpp takes from the file where a context sets nothing. `rope_base` is 0 if the model derives it.
    float rope_base = 0, rope_scale = 1, yarn_attention = 1, yarn_fast = 32, yarn_slow = 1;
    llama_rope_scaling_type rope_scaling = LLAMA_ROPE_SCALING_TYPE_LINEAR;
    uint32_t trained_context = 0, original_context = 0; // the second is 0 if the file has none
    bool has_long_rope = false;                         // contexts longer than the original one rotate differently
    bool has_long_rope_in_later_file = false;

    static ModelFacts read(const Path &path, const RopeOptions &rope);

    uint32_t yarn_context() const { return original_context ? original_context : trained_context; }
    bool fits(const state::Shape &shape) const;
};

// Values in one row of a tensor; 0 for an unknown type.
size_t values_in(const state::TensorShape &tensor);
size_t values_per_token(const state::Shape &shape);

} // namespace kvseq
