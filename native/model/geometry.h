// Tells the codec how a model's KV is divided into heads, and how RoPE has turned them.
#pragma once

#include "codec/codec.h"
#include "model/facts.h"

namespace kvseq {

// If `shape` is not made of the model's heads, the result is one that the lossy codec refuses.
codec::Geometry geometry_of(const ModelFacts &facts, const state::Shape &shape);

// Returns geometry_of() for the layers with a sliding window, which may have heads and RoPE of their own.
std::function<codec::Geometry(const state::Shape &)> window_geometry_of(const ModelFacts &facts);

} // namespace kvseq
