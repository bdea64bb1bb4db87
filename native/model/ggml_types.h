// The sizes of ggml's tensor types, and conversions between them and floats.
#pragma once

#include "options/model_options.h"
#include "state/kv.h"

#include <ggml.h>

namespace kvseq {

// Converts `count` values of any of ggml's types. Throws KVSEQ_ERR_MODEL for a type that holds no real numbers.
void dequantize(ggml_type type, const void *from, float *to, size_t count);

// What the codec needs to read and write a cache whose type is not f16.
const state::Converter &converter();
void add_converter(state::Kv &kv);

// The values in one row of a tensor, or 0 if its type is unknown or its row is no whole number of blocks.
size_t values_per_row(const state::TensorShape &tensor);
size_t values_per_token(const state::Shape &shape);

// Sets a context's K and V types to those of a cache of that shape.
void set_cache_types(ContextOptions &context, const state::Shape &shape);

} // namespace kvseq
