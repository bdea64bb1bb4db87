// Tells the codec what only ggml and the model's metadata know.
#pragma once

#include "codec/codec.h"
#include "model/facts.h"

namespace kvseq {

// ggml's own conversions.
const state::Converter &converter();
void add_converter(state::Kv &kv);

// Not workable, if the shape is not made of the model's heads.
codec::Geometry geometry_of(const ModelFacts &facts, const state::Shape &shape);

// The same for a sliding window's layers, which may have heads and RoPE of their own.
std::function<codec::Geometry(const state::Shape &)> window_geometry(const ModelFacts &facts);

// Takes the step for the recipe's level, or for `kl`. `profile` may be null, unless there is a `kl`.
void use_profile(codec::EncodeParams &encode_params, std::shared_ptr<const codec::Profile> profile,
                 std::optional<double> kl = {});

} // namespace kvseq
